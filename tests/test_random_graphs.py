"""A short, seeded run of `make fuzz` over random graphs, and proof that it finds faults."""

import dataclasses

import pytest

from tensorkiln.passes import inlining, placement
from tensorkiln.plan import memory
from tests.fuzz import checking
from tests.support import targets

pytestmark = pytest.mark.usefixtures("lasting_compilers")


@pytest.mark.parametrize(
    ("target", "graphs"),
    [("cpu", 40), ("interpreter", 4), pytest.param("cuda", 40, marks=targets.CARD.marks)],
    indirect=["target"],
)
def test_random_graphs_are_right(target, graphs):
    passed = []
    checking.fuzz(target, graphs, seed=1, check=lambda *given: passed.append(checking.check(*given)))
    assert len(passed) == graphs


def padding_that_is_always_zero(monkeypatch):
    right = inlining.Inliner._reindex

    def wrong(self, value, reindex, *others):
        return right(self, value, dataclasses.replace(reindex, fill=0), *others)

    monkeypatch.setattr(inlining.Inliner, "_reindex", wrong)


def joined_parts_that_all_start_at_zero(monkeypatch):
    right = placement.Placement.offset
    monkeypatch.setattr(placement.Placement, "offset", lambda self, index: right(self, index) - self.start)


def memory_that_is_used_again_a_step_early(monkeypatch):
    right = memory.plan_arena

    def wrong(blocks):
        return right([dataclasses.replace(block, last=max(block.first, block.last - 1)) for block in blocks])

    monkeypatch.setattr(memory, "plan_arena", wrong)


@pytest.mark.parametrize(
    "plant", [padding_that_is_always_zero, joined_parts_that_all_start_at_zero, memory_that_is_used_again_a_step_early]
)
def test_a_planted_fault_is_found(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match="is off by"):
        checking.fuzz("cpu", 200, seed=1, shrink=False)
