"""Which earlier steps each step must wait for, from the memory that they read and write."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.plan.schema import Region


@dataclass(frozen=True)
class Access:
    region: Region
    writes: bool

    def conflicts_with(self, other: Access) -> bool:
        one, two = self.region, other.region
        if one.space != two.space or not (self.writes or other.writes):
            return False
        if one.space != "arena":
            return one.offset == two.offset
        return one.offset < two.offset + two.bytes and two.offset < one.offset + one.bytes

    def hides(self, earlier: Access) -> bool:
        """Whether any later step that would have to wait for `earlier` has to wait for this one."""
        one, two = self.region, earlier.region
        covers = one.offset <= two.offset and two.offset + two.bytes <= one.offset + one.bytes
        return self.writes and covers and self.conflicts_with(earlier)


def dependencies(steps: Sequence[Sequence[Access]]) -> list[list[int]]:
    """For each step, earlier ones that it follows. Some that follow from those by transitivity are left out."""
    result: list[list[int]] = []
    visible: list[tuple[int, Access]] = []
    for step, accesses in enumerate(steps):
        changing = [access for access in accesses if access.region.space in ("arena", "output", "state")]
        result.append(sorted({earlier for earlier, old in visible if any(new.conflicts_with(old) for new in changing)}))
        visible = [(earlier, old) for earlier, old in visible if not any(new.hides(old) for new in changing)]
        visible += [(step, access) for access in changing]
    return result
