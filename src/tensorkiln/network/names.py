"""Making names unique."""

from __future__ import annotations

from collections.abc import Iterable


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self.taken:
            name = f"{wanted}#{len(self.taken)}" if name == wanted else name + "#"
        self.taken.add(name)
        return name
