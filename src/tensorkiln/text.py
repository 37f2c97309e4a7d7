"""Models' names in messages: safe to print, and not too many."""

from __future__ import annotations

from collections.abc import Sequence

_MOST_LISTED = 3


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def first_few(names: Sequence[str], most: int = _MOST_LISTED) -> str:
    return ", ".join([*map(repr, names[:most]), *["..."] * (len(names) > most)])
