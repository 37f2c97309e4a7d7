"""Loops, conditionals and assertions."""

import numpy as np
import pytest

import tensorkiln.trt as trt
from tensorkiln.errors import ModelError
from tests.trt import support
from tests.trt.sheet import Sheet, wired

COUNT, WHILE = trt.TripLimit
LAST_VALUE, CONCATENATE, REVERSE = trt.LoopOutput


@pytest.fixture
def sheet():
    return Sheet()


def carry(loop, initial, step):
    """A recurrence's value, and the next one."""
    recurrence = loop.add_recurrence(initial)
    following = step(recurrence.get_output(0))
    recurrence.set_input(1, following)
    return recurrence.get_output(0), following


def test_counted_loop_over_a_dynamic_length(sheet):
    x = sheet.random(3, 4)
    data, network = sheet.input(x, [1]), sheet.network
    length = network.add_gather(network.add_shape(data).get_output(0), sheet.integers(1), 0).get_output(0)
    loop = network.add_loop()
    limit = loop.add_trip_limit(length, COUNT)
    column, backward = (loop.add_iterator(data, 1, reverse).get_output(0) for reverse in (False, True))
    total, following = carry(
        loop, sheet.constant(np.zeros(3), np.float32), lambda old: sheet.combined("SUM", old, column)
    )
    assert (column.shape, total.shape, limit.kind, limit.loop) == ((3,), (3,), COUNT, loop)
    sheet.expect(loop.add_loop_output(total, LAST_VALUE), x.sum(1))
    sheet.expect(wired(loop.add_loop_output(following, CONCATENATE, 1), {1: length}), x.cumsum(1), (3, -1))
    sheet.expect(wired(loop.add_loop_output(backward, REVERSE), {1: length}), x.T, (-1, 3))
    sheet.check()


def test_while_loop_is_tested_before_each_iteration(sheet):
    loop = sheet.network.add_loop()
    value, _ = carry(loop, sheet.input(np.float32(3)), lambda old: sheet.combined("SUM", old, old))
    loop.add_trip_limit(sheet.combined("LESS", value, sheet.constant(20, np.float32)), WHILE)
    last = loop.add_loop_output(value, LAST_VALUE)
    sheet.expect(last, np.float32(24))
    sheet.expect(wired(loop.add_loop_output(value, CONCATENATE), {1: sheet.integers(5)}), np.float32([3, 6, 12, 0, 0]))
    results = support.execute(sheet.check(), {"input0": np.float32(50)})
    assert results[last.get_output(0).name] == 50


def test_nested_loops_with_a_conditional(sheet):
    x, network = sheet.random(3, 4), sheet.network
    zero, data = sheet.constant(0, np.float32), sheet.input(x)
    outer, inner, conditional = network.add_loop(), network.add_loop(), network.add_if_conditional()
    outer.add_trip_limit(sheet.integers(3), COUNT)
    inner.add_trip_limit(sheet.input(np.int32(4)), COUNT)
    element = inner.add_iterator(outer.add_iterator(data).get_output(0)).get_output(0)
    conditional.set_condition(sheet.combined("LESS", element, zero))
    entered = conditional.add_input(element).get_output(0)
    chosen = conditional.add_output(sheet.combined("PROD", entered, entered), entered)
    total, _ = carry(inner, zero, lambda old: sheet.combined("SUM", old, chosen))
    row = inner.add_loop_output(total, LAST_VALUE).get_output(0)
    sheet.expect(
        wired(outer.add_loop_output(row, CONCATENATE), {1: sheet.integers(3)}), np.where(x < 0, x * x, x).sum(1)
    )
    sheet.check()


def test_conditional_whose_branches_differ_in_size_and_width(sheet):
    x, network = sheet.random(2, 4), sheet.network
    conditional = network.add_if_conditional()
    conditional.set_condition(sheet.input(np.array(True)))
    entry = conditional.add_input(sheet.input(x))
    part = network.add_slice(entry.get_output(0), (0, 1), (2, 2), (1, 1)).get_output(0)
    result = conditional.add_output(part, network.add_cast(entry.get_output(0), trt.float16).get_output(0))
    assert entry.conditional is result.conditional is conditional
    sheet.expect(result, x[:, 1:3], (2, -1))
    (other,) = support.execute(sheet.check(), sheet.feeds | {"input0": np.array(False)}).values()
    np.testing.assert_allclose(other, x, rtol=1e-3)


def test_assertion_is_checked_before_a_run(sheet):
    x, network = sheet.random(2), sheet.network
    data = sheet.input(x, [0])
    network.add_assertion(sheet.combined("LESS", network.add_shape(data), sheet.constant([4])), "too long")
    sheet.expect(network.add_identity(data), x, (-1,))
    engine = sheet.check()
    with pytest.raises(AssertionError, match="too long"):
        support.execute(engine, {"input0": sheet.random(5)})


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        ("no limit", "would never end. Call add_trip_limit"),
        ("no next value", r"has no input 1. Give it one with set_input\(1"),
        ("escapes", "is used outside its loop, 'mine'"),
        ("not a recurrence", "must read a recurrence of 'mine'"),
        ("no length", "Nothing bounds the length"),
        ("feeds itself", "'mine' needs its own output"),
    ],
)
def test_mistakes_in_loops_are_named(sheet, mistake, complaint):
    network, start = sheet.network, sheet.input(np.float32(1))
    loop = network.add_loop()
    loop.name = "mine"
    recurrence = loop.add_recurrence(start)
    value = recurrence.get_output(0)
    doubled = sheet.combined("SUM", value, value)
    kind = CONCATENATE if mistake == "no length" else LAST_VALUE
    result = loop.add_loop_output(doubled if mistake == "not a recurrence" else value, kind).get_output(0)
    if mistake != "no limit":
        loop.add_trip_limit(sheet.combined("LESS", value, start), WHILE)
    if mistake != "no next value":
        recurrence.set_input(1, result if mistake == "feeds itself" else doubled)
    network.mark_output(doubled if mistake == "escapes" else result)
    with pytest.raises(ModelError, match=complaint):
        network._blueprint()


def test_a_second_limit_or_condition_is_refused(sheet):
    loop, conditional, flag = sheet.network.add_loop(), sheet.network.add_if_conditional(), sheet.constant(True)
    assert [loop.add_trip_limit(flag, WHILE) is None for _ in range(2)] == [False, True]
    assert [conditional.set_condition(flag) is None for _ in range(2)] == [False, True]
    assert sheet.log.errors.count("already has") == 2
