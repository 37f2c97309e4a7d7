"""A loop's counters are shapes, and a loop may append tensors of different lengths."""

import numpy as np
import onnx.parser
import pytest

import tensorkiln as tk
from tests.support import targets
from tests.support.onnx_models import assert_matches, reference

pytestmark = pytest.mark.usefixtures("lasting_compilers")

CONSTANTS = """int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64[1] first = {0}, int64[1] second = {1},
    int64 endless = {9223372036854775807}, bool yes = {1}, float half = {0.5}"""
SHAPES = {"x": [(1, 2), (4, 2), (7, 2)]}


def model_of(outputs, nodes):
    return onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]> g (float[n, 2] x) => ({outputs}) <{CONSTANTS}> {{
            shape = Shape(x)  n = Gather(shape, zero)  {nodes} }}"""
    )


def checked(model, target="cpu", **options):
    engine = targets.build_on(target, model, shapes=SHAPES, **options)
    for rows in (1, 2, 4, 7):
        inputs = {"x": np.arange(2 * rows, dtype=np.float32).reshape(rows, 2) / 4}
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 1e-6)
    return engine


def waits(engine):
    return sum(step.step == "read" for step in engine._program.steps)


def counting(update, test, start="Identity(zero)"):
    """It stacks row i of x. As TensorFlow does, it carries its limit too."""
    return model_of(
        "int64 end, float[k, 2] y",
        f"""start = {start}
        [loop] end, unused, y = Loop(endless, yes, start, n) <body = b (int64 number, bool c, int64 i, int64 limit)
            => (bool more, int64 j, int64 same, float[2] row) {{
            row = Gather(x, i)  same = Identity(limit)  j = {update}  {test} }}>""",
    )


@pytest.mark.parametrize(
    ("model", "rows"),
    [
        (counting("Add(i, one)", "more = Less(j, limit)"), 7),
        (counting("Add(two, i)", "over = GreaterOrEqual(j, limit)  more = Not(over)"), 4),
        (counting("Sub(i, one)", "more = GreaterOrEqual(j, zero)", "Sub(n, one)"), 7),
        (counting("Add(i, one)", "a = Less(j, n)  b = LessOrEqual(number, one)  more = And(a, b)"), 3),
        (counting("Add(i, n)", "more = Less(j, n)"), 1),
    ],
    ids=["up", "by two", "down", "two limits", "by a size"],
)
def test_a_counted_while_loop_needs_no_bound_and_no_wait(model, rows):
    engine = checked(model)
    assert not waits(engine)
    assert engine.context().output_shapes({"x": (7, 2)})["y"] == (rows, 2)


def test_a_counter_bounds_a_loop_that_data_ends_sooner():
    test = "peak = ReduceMax<keepdims = 0>(row)  a = Less(peak, half)  b = Less(j, limit)  more = And(a, b)"
    assert waits(checked(counting("Add(i, one)", test))) == 1


def test_a_value_that_doubles_is_no_counter():
    model = counting("Add(i, i)", "more = Less(j, limit)", "Identity(one)")
    with pytest.raises(tk.ModelError, match="needs a bound for 'loop'"):
        targets.build_on("cpu", model, shapes=SHAPES)


def test_a_counter_is_a_size_inside_its_loop_and_after_it():
    model = model_of(
        "int64[k] y, int64[1] total",
        """end, total = Loop(n, yes, one, first) <body = b (int64 number, bool c, int64 i, int64[1] old)
            => (bool more, int64 j, int64[1] new) {
            steps = Range(zero, i, one)  part = ReduceSum(steps)  new = Add(old, part)
            j = Add(i, two)  more = Identity(c) }>
        y = Range(zero, end, one)""",
    )
    assert not waits(checked(model))


def test_a_counter_that_wraps_around_stays_data():
    model = model_of(
        "int64 end",
        """stride = Constant<value = int64 {100}>()
        end = Loop(n, yes, zero) <body = b (int64 number, bool c, int64 i) => (bool more, int64 j) {
            wide = Add(i, stride)  narrow = Cast<to = 2>(wide)  j = Cast<to = 7>(narrow)  more = Identity(c) }>""",
    )
    checked(model)


def test_a_loop_of_counters_alone():
    model = model_of(
        "int64 end",
        """end = Loop(endless, yes, zero) <body = b (int64 number, bool c, int64 i) => (bool more, int64 j) {
            j = Add(i, two)  more = Less(j, n) }>""",
    )
    checked(model)


def test_a_condition_on_a_growing_shape_is_not_taken_from_the_first_iteration():
    model = model_of(
        "float[k, 2] y",
        """nine = Constant<value = int64 {9}>()
        [loop] end, y = Loop(nine, yes, zero, x) <body = b (int64 number, bool c, int64 i, float[a, 2] old)
            => (bool more, int64 j, float[b, 2] new) {
            row = Gather(x, first)  new = Concat<axis = 0>(old, row)  j = Add(i, one)
            grown = Shape(old)  rows = Gather(grown, zero)  more = LessOrEqual(j, rows) }>""",
    )
    checked(model)


def appending(piece, use, start="SequenceEmpty()"):
    return model_of(
        "float[a, b] y",
        f"""start = {start}
        parts = Loop(n, yes, start) <body = b (int64 i, bool c, seq(float[]) old) => (bool more, seq(float[]) new) {{
            {piece}  new = SequenceInsert(old, piece)  more = Identity(c) }}>
        y = {use}""",
    )


PREFIX = "end = Unsqueeze(i, first)  piece = Slice(x, first, end)"
SELECTED = """row = Gather(x, i)  keep = Greater(row, half)  piece = Compress<axis = 1>(x, keep)"""


@pytest.mark.parametrize(
    "model",
    [
        appending(PREFIX, "ConcatFromSequence<axis = 0>(parts)", "SequenceConstruct(x)"),
        appending(SELECTED, "ConcatFromSequence<axis = -1>(parts)"),
        appending(SELECTED, "SequenceAt(parts, zero)"),
    ],
    ids=["growing", "from data", "one of them"],
)
def test_a_loop_appends_tensors_of_different_lengths(model):
    checked(model)


def test_the_last_chunk_may_be_short_and_rows_need_no_wait():
    def chunks(length):
        return model_of(
            "float[a, 2] y",
            f"""start = SequenceEmpty()
            end, parts = Loop(endless, yes, zero, start) <body = b (int64 number, bool c, int64 i, seq(float[]) old)
                => (bool more, int64 j, seq(float[]) new) {{
                j = Add(i, {length})  begin = Unsqueeze(i, first)  stop = Unsqueeze(j, first)
                piece = Slice(x, begin, stop)  new = SequenceInsert(old, piece)  more = Less(j, n) }}>
            y = ConcatFromSequence<axis = 0>(parts)""",
        )

    checked(chunks("two"))
    assert not waits(checked(chunks("one")))


@pytest.mark.parametrize("limit", ["one", "n"])
def test_a_counter_goes_on_past_a_first_iteration_that_broadcasts(limit):
    model = model_of(
        "int64 end, float[k] y",
        f"""start = Constant<value = float[1] {{0}}>()
        end, y = Loop(endless, yes, zero, start) <body = b (int64 number, bool c, int64 i, float[a] old)
            => (bool more, int64 j, float[b] new) {{
            row = Gather(x, i)  new = Add(old, row)  j = Add(i, one)  more = Less(j, {limit}) }}>""",
    )
    checked(model)


def test_tensors_are_joined_along_another_axis_only_if_their_lengths_agree():
    model = appending(SELECTED, "ConcatFromSequence<axis = 0>(parts)")
    engine, inputs = targets.build_on("cpu", model, shapes=SHAPES), {"x": np.float32([[1, 0], [0, 2]])}
    assert_matches(engine.run(inputs), reference(model)(inputs), 1e-6)
    with pytest.raises(tk.InputError, match="differ in dimension 1"):
        engine.run({"x": np.float32([[1, 0], [3, 2]])})


@pytest.mark.parametrize("split", ["<keepdims = 1>(x)", "(x, one)"])
def test_a_dynamic_dimension_splits_into_a_sequence_of_rows(split):
    checked(model_of("float[1, k] y", f"rows = SplitToSequence{split}  y = ConcatFromSequence<axis = 1>(rows)"))
