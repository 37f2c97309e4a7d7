"""Options that several commands share, and the spelling of shapes and byte counts."""

from __future__ import annotations

import re
from collections.abc import Sequence

import click

Shapes = dict[str, list[tuple[int, ...]]]

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}

engine_argument = click.argument("engine_path", metavar="ENGINE")
device_option = click.option(
    "--device", metavar="cuda:N", help="The GPU to run on. The default is the first that fits."
)
threads_option = click.option(
    "--threads", type=click.IntRange(min=1), help="For a CPU engine. The default is every core."
)


def parse_shapes(_context: click.Context, _option: click.Parameter, flags: Sequence[str]) -> Shapes:
    """NAME=1x3x224x224, or three such shapes joined by colons. Names may hold any character."""
    shapes: Shapes = {}
    for flag in flags:
        name, _, text = flag.rpartition("=")
        parts = [re.split(r"\s*[xX,]\s*", part.strip(" []()")) for part in text.split(":")]
        numeric = all(re.fullmatch(r"[0-9]{1,18}", size) for part in parts for size in part)
        if not name or len(parts) not in (1, 3) or not numeric:
            raise click.BadParameter(
                f"{flag!r} should be like x=1x3x224x224, or x=1x3x224x224:8x3x224x224:32x3x224x224 for min:opt:max."
            )
        if name in shapes:
            raise click.BadParameter(f"input {name!r} is given twice.")
        shapes[name] = [tuple(map(int, part)) for part in parts]
    return shapes


def parse_bytes(_context: click.Context, _option: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?(?:([kmg])i?)?b?", text.strip().lower())
    if match is None:
        raise click.BadParameter(f"{text!r} should be a number of bytes, like 0, 65536, 16M or 1.5GiB.")
    return int(float(match[1]) * _UNITS[match[2] or ""])
