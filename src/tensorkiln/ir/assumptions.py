"""What one version of a graph takes for granted about the input shapes."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorkiln.ir import sizes
from tensorkiln.ir.sizes import Size


@dataclass
class Assumptions:
    """Lowering follows the first two fields, and fills in the others."""

    forced: Mapping[Size, bool] = field(default_factory=dict)
    """Outcomes of tests that decide a version. Any other such test has the outcome that it has at the opt shapes."""
    stretches: bool = False
    """Whether a dynamic size broadcasts in the runs where it is 1. If not, it is taken to equal the sizes it meets."""
    outcomes: dict[Size, bool] = field(default_factory=dict)
    equalities: dict[Size, None] = field(default_factory=dict)
    """The tests that hold where no dynamic size needs to broadcast."""
    stretched: set[tuple[Size, Size]] = field(default_factory=set)
    """Each dynamic size that broadcasts, with the size that it broadcasts to."""
    members: dict[Size, frozenset[Size]] = field(default_factory=dict)
    """For the result of such a broadcast, the sizes that have met in it."""

    @property
    def test(self) -> Size:
        """1 where they all hold, and else 0."""
        tests = [1, *self.equalities, *(test if outcome else 1 - test for test, outcome in self.outcomes.items())]
        return functools.reduce(sizes.minimum, tests)

    def may_affect(self, size: Size) -> bool:
        """Whether another version may have another size in its place, or none, going by what is assumed so far."""
        return bool(self.outcomes) or not sizes.symbols(size).isdisjoint(sizes.symbols(*self.equalities))
