"""The ratios to the fastest peer, as an SVG picture. Bars start at 1, so a loss points the other way."""

import math
from collections.abc import Iterator
from xml.sax.saxutils import escape

from .catalogue import MODELS
from .results import Results, Row, cards, rows

_PANELS = ("Batch 1", "Batch 8", "Large batch")
_LEFT, _PANEL, _GAP, _VALUE, _TOP, _ROW, _BAR = 150, 190, 16, 44, 76, 22, 12
_FASTER, _SLOWER = "#2f6fb3", "#d1492e"
_STYLE = (
    "text{font:12px system-ui,'Segoe UI','DejaVu Sans',sans-serif;fill:#24292f}"
    f".head{{font-weight:600}}.note{{fill:#57606a;font-size:11px}}.loss{{fill:{_SLOWER};font-weight:600}}"
)


def _text(x: float, y: float, words: str, kind: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"' + f' class="{kind}"' * bool(kind) + f">{escape(words)}</text>"


def _upright(x: float, top: float, height: float, colour: str, width: float) -> str:
    return f'<path d="M{x:.1f} {top}v{height}" stroke="{colour}" stroke-width="{width}"/>'


def _bar(row: Row, one: float, scale: float, y: int) -> Iterator[str]:
    if row.ratio is None:
        yield _text(one + 6, y + 4, "no peer" if row.ours["is_right"] else "wrong", "loss")
        return
    end, target = (one + (ratio - 1) * scale for ratio in (row.ratio, row.target or 1))
    place = f'x="{min(one, end):.1f}" y="{y - _BAR // 2}" width="{abs(end - one):.1f}" height="{_BAR}"'
    yield f'<rect {place} fill="{_FASTER if row.ratio >= 1 else _SLOWER}"/>'
    if target > one:
        yield _upright(target, y - 8, 16, "#24292f", 2)
    yield _text(max(one, end, target) + 6, y + 4, f"{row.ratio:.2f}x", "loss" * (row.ratio < 1))


def svg(results: Results) -> str:
    shown = [row for row in rows(results) if row.batch in MODELS[row.model].batches]
    titles = list(dict.fromkeys(row.title for row in shown))
    ratios = [1, 1.5, *(ratio for row in shown for ratio in (row.ratio, row.target) if ratio)]
    least = math.floor(min(ratios) * 10) / 10
    scale = (_PANEL - _VALUE) / (max(ratios) - least)
    ones = [_LEFT + panel * (_PANEL + _GAP) + (1 - least) * scale for panel in range(len(_PANELS))]
    width, bottom = _LEFT + len(_PANELS) * (_PANEL + _GAP) + 24, _TOP + len(titles) * _ROW
    heading = f"Speed over the fastest FP16 peer, on an {cards(results)}"
    parts = [f'<rect width="{width}" height="{bottom + 14}" fill="#fff"/>', _text(12, 22, heading, "head")]
    parts.append(_text(12, 40, "Bars start at the peer's speed, and a red one is slower. Ticks are targets.", "note"))
    for line, title in enumerate(titles):
        if line % 2 == 0:
            parts.append(f'<rect x="6" y="{_TOP + line * _ROW}" width="{width - 12}" height="{_ROW}" fill="#f3f5f7"/>')
        parts.append(_text(12, _TOP + line * _ROW + _ROW // 2 + 4, title))
    for row in shown:
        y, panel = _TOP + titles.index(row.title) * _ROW + _ROW // 2, {1: 0, 8: 1}.get(row.batch, 2)
        parts += _bar(row, ones[panel], scale, y)
        if panel == 2:
            parts.append(_text(width - 34, y + 4, str(row.batch), "note"))
    for one, name in zip(ones, _PANELS, strict=True):
        parts += [_text(one, _TOP - 8, name, "head"), _upright(one, _TOP, bottom - _TOP, "#8c959f", 1)]
    parts.append(_text(width - 38, _TOP - 8, "batch", "note"))
    size = f'width="{width}" height="{bottom + 14}" viewBox="0 0 {width} {bottom + 14}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">'
    return "\n".join([opening, f"<title>{escape(heading)}</title>", f"<style>{_STYLE}</style>", *parts, "</svg>\n"])
