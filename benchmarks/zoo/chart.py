"""The speed-ups over the fastest peer, as an SVG picture. The scale is logarithmic, so a loss is as long as a win."""

import math
from collections.abc import Iterator
from xml.sax.saxutils import escape

from .report import Results, Row, is_level, machines, rows

_LEFT, _VALUE, _TOP, _ROW = 290, 56, 52, 16
_LONGEST_COLUMN, _BARS, _NARROW_BARS = 100, 420, 170
_FASTER, _SLOWER, _UNEVEN = "#2f6fb3", "#d1492e", "#b6c2cf"
_STYLE = f"text{{font:12px system-ui,sans-serif;fill:#24292f}}.head{{font-weight:600}}.loss{{fill:{_SLOWER}}}"


def _text(x: float, y: float, words: str, kind: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"' + f' class="{kind}"' * bool(kind) + f">{escape(words)}</text>"


def _bar(row: Row, left: float, one: float, top: float, scale: float) -> Iterator[str]:
    end, is_loss = one + math.log(row.speed or 1) * scale, (row.speed or 0) < 1
    box = f'x="{min(one, end):.1f}" y="{top + 3}" width="{abs(end - one):.1f}" height="{_ROW - 5}"'
    yield _text(left + 12, top + 13, row.title)
    yield f'<rect {box} fill="{_SLOWER if is_loss else _FASTER if is_level(row) else _UNEVEN}"/>'
    yield _text(max(one, end) + 6, top + 13, f"{row.speed:.2f}x" if row.speed else "wrong", "loss" * is_loss)


def svg(results: Results) -> str:
    """More rows than fit in a column go in several, with the slowest first.

    Entries that are timed against an engine for one shape are left out, as torch.compile is not among their peers.
    """
    shown = [row for row in rows(results) if row.peer and f"fixed {row.precision}" not in row.timed]
    columns = max(math.ceil(len(shown) / _LONGEST_COLUMN), 1)
    if columns > 1:
        shown.sort(key=lambda row: row.speed or 0)
    bars, length = _BARS if columns == 1 else _NARROW_BARS, math.ceil(len(shown) / columns)
    logs = [0, 0.5, *(math.log(row.speed) for row in shown if row.speed)]
    scale, pitch = bars / (max(logs) - min(logs)), _LEFT + bars + _VALUE
    width, height = columns * pitch, _TOP + length * _ROW + 10
    heading = "Speed-up over the fastest FP16 peer, on a logarithmic scale"
    caption = machines(results) + ". Grey: the peer has no CUDA graph." * (not all(map(is_level, shown)))
    parts = [f'<rect width="{width}" height="{height}" fill="#fff"/>', _text(12, 20, heading, "head")]
    parts.append(_text(12, 38, caption))
    for column in range(columns):
        one = column * pitch + _LEFT - min(logs) * scale
        for place, row in enumerate(shown[column * length :][:length]):
            parts += _bar(row, column * pitch, one, _TOP + place * _ROW, scale)
        parts.append(f'<path d="M{one:.1f} {_TOP}V{height - 10}" stroke="#8c959f"/>')
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" role="img">'
    return "\n".join([opening, f"<title>{heading}</title>", f"<style>{_STYLE}</style>", *parts, "</svg>\n"])
