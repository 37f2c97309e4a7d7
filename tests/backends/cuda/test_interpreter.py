"""The interpreter that stands in for a card finds what the tests rely on it to find."""

import contextlib

import pytest

from tensorkiln.plan.memory import aligned_bytes


def launch(*lines, grid=1):
    """Runs a kernel on a buffer of eight floats."""
    from tests.support.interpreter import Kernel

    memory = aligned_bytes(64)
    start = memory.ctypes.data
    text = 'def kernel(buffer: "*fp32"):\n    at = tl.program_id(0) * 4 + tl.arange(0, 4)\n'
    kernel = Kernel(text + "".join(f"    {line}\n" for line in lines))
    kernel.launch(grid, [start], lambda first, last: start <= first and last < start + 32)


@pytest.mark.parametrize(
    "access", ["tl.load(buffer + at, {})", "tl.store(buffer + at, 2.0, {})", "tl.atomic_add(buffer + at, 2.0, {})"]
)
def test_every_block_has_its_addresses_checked(access):
    launch(access.format(None), grid=2)
    launch(access.format("at < 8"), grid=3)
    for mask in (None, "at < 9"):
        with pytest.raises(AssertionError, match="illegal address"):
            launch(access.format(mask), grid=3)


def test_calls_that_differ_in_a_type_or_a_constant_are_told_apart():
    launch("at // 2")
    with pytest.raises(TypeError, match="unexpected type"):
        launch("at // 2.0")
    launch("at + at")
    with pytest.raises(ValueError, match="incompatible dimensions"):
        launch("at + tl.arange(0, 8)")


@pytest.mark.parametrize(
    ("reading", "fault"),
    [("wait wgmma finish release", None), ("wait wgmma release finish", "overwritten"), ("wait", "deadlock")],
)
def test_roles_that_misuse_a_barrier_are_caught(reading, fault):
    from tests.support.interpreter import Kernel

    steps = {
        "wait": "mbarrier.wait(barriers.index(0), 0)",
        "wgmma": "hopper.warpgroup_mma(tile, tile, gl.full((2, 2), 0, tl.float32), is_async=True)",
        "finish": "hopper.warpgroup_mma_wait(0, [None])",
        "release": "mbarrier.arrive(barriers.index(1))",
    }
    kernel = Kernel(f"""
def kernel(unused: "i32"):
    tile = gl.allocate_shared_memory(tl.float32, [2, 2], None)
    barriers = gl.allocate_shared_memory(tl.int64, [4, 1], None)
    mbarrier.init(barriers.index(0), 1)
    def read():
        {"; ".join(map(steps.get, reading.split()))}
    def write():
        mbarrier.arrive(barriers.index(0))
        mbarrier.wait(barriers.index(1), 0)
        tile.store(gl.full((2, 2), 1, tl.float32))
    gl.warp_specialize([(read, ()), (write, ())])
""")
    with pytest.raises(AssertionError, match=fault) if fault else contextlib.nullcontext():
        kernel.launch(1, [0], None)
