"""Names come from models, so what a terminal would obey in them is spelled out."""

from __future__ import annotations


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
