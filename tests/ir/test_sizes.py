"""The size algebra: whatever it rewrites or proves must hold for every value of the variables."""

import itertools
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorkiln.ir import sizes
from tensorkiln.ir.evaluate import evaluate_size
from tensorkiln.ir.sizes import Axis, Symbol

N, W = Symbol(0, "n", 0, 2, 3), Symbol(1, "w", 1, 3, 4)
ROW, COLUMN, LANE = Axis("row", N * W), Axis("column", W), Axis("lane", 4)
POINTS = [
    {N: n, W: w, ROW: row, COLUMN: column, LANE: lane}
    for n, w, lane in itertools.product((1, 2, 3), (1, 2, 3, 4), (0, 1, 3))
    for row in {0, n * w // 2, n * w - 1}
    for column in {0, w - 1}
]
OPERATIONS = {
    "+": (lambda a, b: a + b, lambda a, b: a + b),
    "-": (lambda a, b: a - b, lambda a, b: a - b),
    "*": (lambda a, b: a * b, lambda a, b: a * b),
    "//": (sizes.floor_divide, lambda a, b: a // b if b else 0),
    "%": (sizes.remainder, lambda a, b: a % b if b else 0),
    "min": (sizes.minimum, min),
    "max": (sizes.maximum, max),
}
numbers = st.sampled_from([-3, -1, 0, 1, 2, 3, 4, 6, 8])
divisors = numbers | st.sampled_from([W, 2 * W, N * W, W + 1, W * W + W, N])
trees = st.recursive(
    numbers | st.sampled_from([N, W, ROW, COLUMN, LANE]),
    lambda inner: (
        st.tuples(st.sampled_from(["+", "-", "*", "min", "max"]), inner, inner)
        | st.tuples(st.sampled_from(["*", "//", "%"]), inner, divisors)
    ),
    max_leaves=7,
)


def simplified(tree):
    return OPERATIONS[tree[0]][0](*map(simplified, tree[1:])) if isinstance(tree, tuple) else tree


def value(tree, point):
    if isinstance(tree, tuple):
        return OPERATIONS[tree[0]][1](*(value(part, point) for part in tree[1:]))
    return int(evaluate_size(tree, point))


@settings(max_examples=1500, derandomize=True, deadline=None, database=None)
@given(trees)
def test_rewriting_keeps_values_and_proofs_are_true(tree):
    size = simplified(tree)
    recombined, proved = sizes.recombine(size), sizes.is_nonnegative(size)
    for point in POINTS:
        expected = value(tree, point)
        assert value(size, point) == value(recombined, point) == expected
        assert sizes.low(size) <= expected <= sizes.high(size)
        assert expected >= 0 or not proved
        assert expected % (sizes.divisor(size) or 1) == 0


def test_halving_chains_collapse():
    height = Symbol(0, "h", 32, 64, 640)
    halved = height
    for _ in range(5):
        halved = (halved + 2 - 3) // 2 + 1
    assert halved == (height + 31) // 32


@pytest.mark.parametrize("shape", [(2, 3, 4), (N, 7, 7), (N + 1, W, W), (3, W + 2, (W + 1) // 2)])
def test_splitting_an_index_and_flattening_it_again_is_free(shape):
    flat = Axis("flat", sizes.product(shape))
    assert sizes.flatten_index(sizes.split_index(flat, shape), shape) == flat


def test_an_index_is_known_to_be_below_a_dynamic_extent():
    assert sizes.is_within(COLUMN, W)
    assert not sizes.is_within(COLUMN + 1, W)
    assert (ROW * W + COLUMN) // W == ROW
    assert (ROW * W + COLUMN + 1) // W != ROW


@pytest.mark.parametrize("tokens", [499, Symbol(0, "tokens", 2, 64, 640)])
def test_the_shift_of_relative_positions_needs_no_division(tokens):
    """Rows of 2T are read as rows of T, and all but the first of those as rows of 2T - 1."""
    query, key, row, column = (
        Axis("query", tokens),
        Axis("key", tokens),
        Axis("row", 2 * tokens),
        Axis("column", tokens),
    )
    place = sizes.split_index(row * tokens + column, (tokens, 2 * tokens))
    down, across = sizes.split_index(query * (2 * tokens - 1) + key, (2 * tokens - 1, tokens))
    found = [sizes.recombine(sizes.substitute(own, {row: down + 1, column: across})) for own in place]
    assert found == [query, key - query + tokens]


def test_a_product_of_cropped_sides_divides_like_any_other():
    height, width = Symbol(0, "h", 3, 64, 640) - 2, Symbol(1, "w", 3, 64, 640) - 2
    assert (sizes.low(height * width), sizes.high(height * width)) == (1, 638 * 638)
    index = Axis("image", 4), Axis("y", height), Axis("x", width)
    assert sizes.split_index(sizes.flatten_index(index, (4, height, width)), (4, height, width)) == index


def test_lanes_stay_contiguous_through_an_aligned_remainder_only():
    position = 4 * Axis("vector", 100) + LANE
    assert sizes.stride_along(position % 12, LANE) == 1
    assert sizes.stride_along(position % 10, LANE) is None


def test_dividing_by_a_size_that_may_be_zero_does_not_cancel():
    assert evaluate_size((N * W) // N, {N: 0, W: 3}) == 0


def test_sizes_survive_pickling():
    size = (ROW // W) * N + sizes.minimum(COLUMN, 2)
    copy = pickle.loads(pickle.dumps(size))
    assert (copy, copy.variables, copy.high) == (size, size.variables, size.high)


def test_remembered_results_keep_the_symbols_of_two_models_apart():
    for kind, label in ((Symbol, "batch"), (Symbol, "rows"), (sizes.Unknown, "rows")):
        size = (3 * kind(0, label, 1, 2, 9) + 1) // 2
        assert [(type(own), own.label) for own in sizes.symbols(size)] == [(kind, label)]


def test_a_multiple_of_a_sum_that_may_be_zero_divides_exactly():
    """As in a detector's reshape to [anchors, -1], where the anchors of several levels are added up."""
    anchors = 5 * N * W + 3 * N
    assert sizes.divide_exactly(4 * anchors, anchors) == 4
    assert sizes.divide_exactly(4 * anchors + 1, anchors) is None
