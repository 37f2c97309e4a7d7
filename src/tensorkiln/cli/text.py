"""Formatting for the terminal."""

from __future__ import annotations

from collections.abc import Sequence

import click

from tensorkiln.text import printable


def echo(text: str = "") -> None:
    click.echo(printable(text))


def size_text(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size_bytes < 1024:
            return f"{size_bytes:.{0 if unit == 'B' else 1}f} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:.2f} GiB"


def shape_text(shape: Sequence[object]) -> str:
    return "[" + ", ".join(map(str, shape)) + "]"


def echo_table(rows: Sequence[Sequence[str]], alignments: str) -> None:
    """`alignments` has a < or > for each column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (f"{cell:{side}{width}}" for cell, side, width in zip(row, alignments, widths, strict=True))
        click.echo(("  " + "  ".join(padded)).rstrip())
