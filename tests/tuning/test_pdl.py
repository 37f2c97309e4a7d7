"""Programmatic dependent launch, and concurrent groups of independent kernels."""

import itertools

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.backends.base import LATE
from tensorkiln.linker import concurrent_groups
from tensorkiln.plan.schema import Entry, Launch
from tensorkiln.runtime.cuda import driver
from tensorkiln.runtime.cuda.graph_launch import shared_bytes_for
from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, reference

pytestmark = pytest.mark.usefixtures("lasting_compilers")


def check(engine, model, feeds):
    """The fake driver runs each concurrent group backwards."""
    assert_matches(targets.run_guarded(engine, feeds), reference(model)(feeds), 5e-3)


def branches():
    net = Net()
    x = net.input(4, 16)
    heads = [net.MatMul(net.Softmax(net.Mul(x, net.weights(16))), net.weights(16, 16)) for _ in range(3)]
    return net, net.model(net.Softmax(net.Concat(*heads, axis=1)))


def test_branches_run_side_by_side_even_into_one_concatenation(fake_driver):
    net, model = branches()
    check(targets.build_on("interpreter", model), model, net.feeds()[0])
    assert fake_driver.group_sizes == [3, 3, 1]


def test_a_part_of_a_concatenation_waits_for_the_part_that_it_reads(fake_driver):
    net = Net()
    first = net.Softmax(net.input(4, 16))
    model = net.model(net.Softmax(net.Concat(first, net.MatMul(first, net.weights(16, 16)), axis=1)))
    check(targets.build_on("interpreter", model), model, net.feeds()[0])
    assert fake_driver.group_sizes == [1, 1, 1]


def test_large_kernels_run_alone(fake_driver, monkeypatch):
    monkeypatch.setattr(concurrent_groups, "_MOST_BYTES", 4 * 16 * 4)
    net, model = branches()
    check(targets.build_on("interpreter", model), model, net.feeds()[0])
    assert fake_driver.group_sizes == [1] * 7


def test_a_scatter_waits_for_the_copy_that_it_changes(fake_driver):
    net = Net()
    data, updates = net.input(8, 4), net.input(3, 4)
    model = net.model(net.ScatterND(net.Exp(data), np.array([[1], [5], [2]]), updates))
    check(targets.build_on("interpreter", model), model, net.feeds()[0])
    assert fake_driver.group_sizes == [1, 1]


@pytest.mark.parametrize(("rows", "sizes"), [(2, [1, 2]), (0, [1, 1])])
def test_a_launch_waits_in_place_of_one_that_is_skipped(rows, sizes, fake_driver):
    net = Net()
    x, some = net.Softmax(net.input(16, name="x")), net.input(("rows", 0, 2, 4), 16, name="some")
    model = net.model(net.Add(some, x), net.Mul(net.weights(3, 16), x))
    feeds = {"x": np.arange(16, dtype=np.float32), "some": np.ones((rows, 16), np.float32)}
    check(targets.build_on("interpreter", model, shapes=net.profile), model, feeds)
    assert fake_driver.group_sizes == sizes


def test_specialised_gemms_wait_late_and_need_no_memory_for_descriptors():
    net = Net()
    x = net.input(2048, 1024, dtype=np.float16)
    for shape in itertools.pairwise((1024, 2048, 512, 1024, 1024)):
        x = net.Relu(net.MatMul(x, net.weights(*shape, dtype=np.float16)))
    (program,) = tk.build(net.model(x), device="sm_90", tactic_sources="-products,-chains")._bundle.plan.programs
    launches = [step for step in program.steps if isinstance(step, Launch)]
    waits = [program.sizes[own.value].a for step in launches for own in step.arguments if own.type == "waits"]
    assert waits == [LATE] * 4
    assert not any(kernel.workspace_bytes for kernel in program.kernels)


@pytest.mark.gpu
def test_on_a_card_concurrent_groups_give_the_same_values_on_every_run():
    net, model = branches()
    engine = targets.build_on("cuda", model)
    for _ in range(20):
        feeds = net.feeds()[0]
        assert_matches(engine.run(feeds), reference(model)(feeds), 5e-3)


@pytest.mark.parametrize(("device", "overlaps"), [("sm_90", [True, False]), ("sm_80", [False, False])])
def test_untimed_only_short_kernels_overlap_and_they_ask_for_the_most_shared_memory(device, overlaps):
    net = Net()
    (program,) = tk.build(
        net.model(net.Exp(net.input(8)), net.Exp(net.input(1 << 26))), device=device
    )._bundle.plan.programs
    assert [step.overlap for step in program.steps] == overlaps
    assert [program.entries[step.entry].most_shared for step in program.steps] == overlaps


@pytest.mark.parametrize(("grid", "share"), [(1, 1), (132, 1), (133, 2), (528, 4), (529, 25)])
def test_an_sm_has_room_for_only_its_share_of_a_few_overlapping_blocks(grid, share, fake_driver):
    entry, (card,) = Entry("module", shared_bytes=8192, most_shared=True), driver.cards()
    # The driver keeps a kilobyte for each block.
    assert (card.shared_bytes + 1024) // (shared_bytes_for(entry, grid, card) + 1024) == share
    assert shared_bytes_for(Entry("module", shared_bytes=8192), grid, card) == 8192


def test_launches_claim_that_memory(fake_driver):
    net, model = branches()
    targets.build_on("interpreter", model).run(net.feeds()[0])
    assert set(fake_driver.shared_bytes) == {227 * 1024 // 2}
