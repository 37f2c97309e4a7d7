"""Random ways of moving elements about."""

import math
import operator

import numpy as np
from hypothesis import strategies as st

from tests.fuzz.arithmetic import is_filled
from tests.fuzz.growing import ONE, each, fixed, is_fixed, layer, with_dimension

_RANKS = range(1, 7)


def reshaped(grower, x, axis, count, sizes, dimensions):
    """With `count` dimensions from `axis` on replaced. The others' sizes are read from the tensor, as exporters do."""
    before, after = grower.sizes_of(x, range(axis)), grower.sizes_of(x, range(axis + count, x.rank))
    name = grower.net.Reshape(x.name, grower.net.Concat(before, sizes, after, axis=0), allowzero=1)
    return x.but(name, shape=(*x.shape[:axis], *dimensions, *x.shape[axis + count :]))


@layer(4, large=10)
def transpose(grower):
    if x := grower.pick(dtype=None, ranks=range(2, 7)):
        order = grower.draw(st.permutations(range(x.rank)))
        return x.but(grower.net.Transpose(x.name, perm=order), shape=tuple(x.shape[axis] for axis in order))
    return None


@layer(2)
def merge_dimensions(grower):
    if x := grower.pick(dtype=None, ranks=range(2, 7)):
        axis = grower.integer(0, x.rank - 2)
        size = grower.net.Mul(grower.sizes_of(x, [axis]), grower.sizes_of(x, [axis + 1]))
        return reshaped(grower, x, axis, 2, size, [each(operator.mul, *x.shape[axis : axis + 2])])
    return None


@layer(2)
def split_dimension(grower):
    x = grower.pick(dtype=None, ranks=_RANKS)
    if not x or (axis := grower.axis(x, lambda own: is_fixed(own) and is_filled(own))) is None:
        return None
    size = x.shape[axis][0]
    first = grower.choice([factor for factor in range(size, 0, -1) if size % factor == 0])
    return reshaped(grower, x, axis, 1, [first, size // first], [fixed(first), fixed(size // first)])


@layer(0, large=8)
def interleave(grower):
    """Takes an axis's elements from a few equal parts in turn, or deals them out to such parts."""
    x = grower.pick(dtype=None, ranks=range(1, 6))
    ways = grower.choice((2, 4, 8, 3))
    if not x or (axis := grower.axis(x, lambda own: is_fixed(own) and is_filled(own) and own[0] % ways == 0)) is None:
        return None
    sizes = [ways, x.shape[axis][0] // ways][:: grower.choice((1, -1))]
    parts = reshaped(grower, x, axis, 1, sizes, list(map(fixed, sizes)))
    order = [*range(axis), axis + 1, axis, *range(axis + 2, parts.rank)]
    swapped = parts.but(grower.net.Transpose(parts.name, perm=order), shape=tuple(parts.shape[at] for at in order))
    return reshaped(grower, swapped, axis, 2, [x.shape[axis][0]], [x.shape[axis]])


@layer()
def squeeze(grower):
    x = grower.pick(lambda own: ONE in own.shape, dtype=None)
    if not x:
        return None
    axis = grower.axis(x, ONE.__eq__)
    return x.but(grower.net.Squeeze(x.name, [axis]), shape=with_dimension(x.shape, axis))


@layer(3)
def slice_(grower):
    if not (x := grower.pick(dtype=None, ranks=_RANKS)):
        return None
    axis, step = grower.axis(x), grower.choice((1, 2, -1, 3, -2))
    start, stop = grower.choice((0, 1, 2, -3)), grower.choice((2**62, -1, -2, 4))
    if step < 0:
        start, stop = grower.choice((-1, 2**62)), grower.choice((-(2**62), 0))
    size = each(lambda own: len(range(own)[start:stop:step]), x.shape[axis])
    return x.but(grower.net.Slice(x.name, [start], [stop], [axis], [step]), shape=with_dimension(x.shape, axis, size))


@layer(3)
def pad(grower):
    x = grower.pick(lambda own: all(map(is_filled, own.shape)), ranks=_RANKS)
    if not x:
        return None
    axis, mode = grower.axis(x), grower.choice(("constant", "constant", "edge", "reflect", "wrap"))
    most = 3 if mode in ("constant", "edge") else min(*x.shape[axis], 4) - 1
    pads, fill = [grower.integer(0, most) for _ in range(2)], grower.choice((0.0, 1.5)) if mode == "constant" else None
    size = each(lambda own: own + sum(pads), x.shape[axis])
    return x.but(grower.net.Pad(x.name, pads, fill, [axis], mode=mode), shape=with_dimension(x.shape, axis, size))


@layer(4)
def concatenate(grower):
    if not (x := grower.pick(dtype=None, ranks=_RANKS)):
        return None
    axis, parts = grower.axis(x), [x]
    for _ in range(grower.choice((1, 1, 2, 9))):
        if len(parts) < 3 and grower.chance(4):
            other = grower.new_input(with_dimension(x.shape, axis, grower.dimension(8)), x.dtype)
        else:
            other = grower.pick(
                lambda own: with_dimension(own.shape, axis) == with_dimension(x.shape, axis) and own != parts[-1],
                dtype=x.dtype,
                ranks=[x.rank],
            )
        parts.append(other or x)
    size = each(lambda *sizes: sum(sizes), *(part.shape[axis] for part in parts))
    name = grower.net.Concat(*(part.name for part in parts), axis=axis)
    return x.but(name, shape=with_dimension(x.shape, axis, size), exact=all(part.exact for part in parts))


@layer(2)
def growing_concatenations(grower):
    """Of a tensor's pieces, and of ever more tensors that are each computed from the concatenation before."""
    x = grower.pick(lambda own: own.rank > 1 and all(map(is_filled, own.shape)), ranks=range(2, 5))
    if not x or (axis := grower.axis(x, is_fixed)) is None:
        return None
    net, size = grower.net, x.shape[axis][0]
    cut = grower.integer(0, size)
    parts = list(net.Split(x.name, [cut, size - cut], axis=axis, outputs=2))[:: grower.choice((1, 1, -1))]
    results = []
    for _ in range(grower.integer(1, 3)):
        joined = net.Concat(*parts, axis=axis)
        results.append(x.but(joined, shape=with_dimension(x.shape, axis, fixed(size)), exact=False))
        parts.insert(grower.choice((len(parts), len(parts), 0)), net.ReduceMax(net.Tanh(joined), [axis]))
        size += 1
    return results


@layer()
def split(grower):
    x = grower.pick(dtype=None, ranks=_RANKS)
    if not x or (axis := grower.axis(x, is_fixed)) is None:
        return None
    first = grower.integer(0, x.shape[axis][0])
    sizes = [first, x.shape[axis][0] - first]
    names = grower.net.Split(x.name, sizes, axis=axis, outputs=2)
    return [
        x.but(name, shape=with_dimension(x.shape, axis, fixed(size))) for name, size in zip(names, sizes, strict=True)
    ]


@layer(2)
def repeat(grower):
    if not (x := grower.pick(dtype=None, ranks=_RANKS)):
        return None
    axis, count = grower.axis(x), grower.integer(2, 4)
    counts = [count if place == axis else 1 for place in range(x.rank)]
    name = (grower.net.Expand if x.shape[axis] == ONE else grower.net.Tile)(x.name, counts)
    return x.but(name, shape=with_dimension(x.shape, axis, each(count.__mul__, x.shape[axis])))


@layer(2)
def gather(grower):
    x = grower.pick(dtype=None, ranks=_RANKS)
    if not x or (axis := grower.axis(x, is_filled)) is None:
        return None
    shape, size = tuple(fixed(grower.extent(8)) for _ in range(grower.choice((1, 0, 2)))), min(x.shape[axis])

    def places(sizes):
        return grower.net.rng.integers(-size, size, sizes)

    index = grower.new_input(shape, np.int64, places).name if grower.chance(2) else places([own[0] for own in shape])
    return x.but(grower.net.Gather(x.name, index, axis=axis), shape=with_dimension(x.shape, axis, *shape))


@layer()
def scatter(grower):
    """No two places are the same."""
    x = grower.pick(lambda own: all(map(is_filled, own.shape)), ranks=_RANKS)
    if not x:
        return None
    net = grower.net
    rows = net.rng.permutation(min(x.shape[0]))[: grower.integer(1, 3)]
    updates = net.Neg(net.Gather(x.name, rows[::-1].copy()))
    return x.but(net.ScatterND(x.name, rows[:, None], updates, reduction=grower.choice(("none", "add", "max"))))


@layer()
def triangle(grower):
    if x := grower.pick(ranks=range(2, 7)):
        return x.but(grower.net.Trilu(x.name, np.int64(grower.integer(-2, 2)), upper=grower.integer(0, 1)))
    return None


@layer(large=4)
def depth_to_space(grower):
    x = grower.pick(lambda own: is_fixed(own.shape[1]) and math.gcd(*own.shape[1], 4) == 4, ranks=[4])
    if not x:
        return None
    images, channels, *plane = x.shape
    name = grower.net.DepthToSpace(x.name, blocksize=2, mode=grower.choice(("DCR", "CRD")))
    return x.but(name, shape=(images, fixed(channels[0] // 4), *(each((2).__mul__, own) for own in plane)))
