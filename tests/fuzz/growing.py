"""Growing a random model a layer at a time. Every choice is Hypothesis's, so that it can shrink a failure."""

import math
from dataclasses import dataclass, replace

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

from tests.support.onnx_models import Net

LAYERS, LARGE_LAYERS = [], []
ONE = (1, 1, 1)
_MOST_ELEMENTS, _MOST_LARGE_ELEMENTS = 30_000, 10_000_000
_LARGE_COUNTS = (1 << 21, 1_000_003, 3_110_400, 1 << 20, 1_500_000)
_LONG_EXTENTS = (1024, 540, 4097, 960, 197, 16384, 333)
_MOST_RANK = 6
_EXTENTS = (2, 3, 1, 4, 5, 7, 8, 6, 9, 12, 16, 17, 32, 33, 48)


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple
    """Each dimension is its three sizes: at the profile's min, opt and max."""
    dtype: type = np.float32
    exact: bool = False
    """Whether every implementation gives the same bits. Only then may it be rounded, compared or sorted."""

    @property
    def rank(self):
        return len(self.shape)

    def but(self, name, **changes):
        return replace(self, name=name, **changes)


def layer(weight=1, *, large=None):
    """Registers a function of a Grower that adds nodes. It returns their results, or None if nothing suits it.

    `large` is its weight in models of large tensors, if that differs.
    """

    def register(function):
        LAYERS.extend([function] * weight)
        LARGE_LAYERS.extend([function] * (weight if large is None else large))
        return function

    return register


def fixed(size):
    return (size, size, size)


def is_fixed(dimension):
    return len(set(dimension)) == 1


def each(function, *dimensions):
    return tuple(map(function, *dimensions))


def with_dimension(shape, axis, *dimensions):
    return (*shape[:axis], *dimensions, *shape[axis + 1 :])


class Grower:
    def __init__(self, draw, *, large=False):
        self.draw, self.is_large = draw, large
        self.net = Net(opset=21, seed=self.integer(0, 1 << 16))
        self.tensors = []
        self._dynamic = {}
        self._may_be_dynamic, self._may_be_empty = self.chance(2), self.chance(5)

    def integer(self, low, high):
        return self.draw(st.integers(low, high))

    def choice(self, options):
        return options[self.integer(0, len(options) - 1)]

    def chance(self, one_in):
        return self.integer(1, one_in) == one_in

    def extent(self, most=48):
        return self.choice([size for size in _EXTENTS if size <= max(most, 1)])

    def dimension(self, most):
        if self._may_be_dynamic and self.chance(3):
            least = 0 if self._may_be_empty and self.chance(2) else self.integer(1, 3)
            usual = least + self.integer(0, 4)
            return (least, usual, usual + self.extent(most // 2))
        return fixed(0 if self._may_be_empty and self.chance(12) else self.extent(most))

    def shape(self, rank, elements=4000):
        shape = []
        for _ in range(rank):
            shape.append(self.dimension(elements))
            elements //= max(shape[-1][2], 1)
        return tuple(shape)

    def large_shape(self, rank):
        """Millions of elements, nearly all of them along one axis or two."""
        shape, axes = list(self.shape(rank, 256)), self.draw(st.permutations(range(rank)))
        if rank > 1 and self.chance(2):
            shape[axes[1]] = fixed(self.choice(_LONG_EXTENTS))
        others = math.prod(max(*own, 1) for own in with_dimension(shape, axes[0]))
        length = max(self.choice(_LARGE_COUNTS) // others, 2)
        shape[axes[0]] = (1, length // 3 + 1, length) if self._may_be_dynamic and self.chance(2) else fixed(length)
        return tuple(shape)

    def fits(self, *shape):
        most = _MOST_LARGE_ELEMENTS if self.is_large else _MOST_ELEMENTS
        return len(shape) <= _MOST_RANK and math.prod(max(*own, 1) for own in shape) <= most

    def quarters(self, shape):
        return (self.net.rng.integers(-8, 9, shape) / 4).astype(np.float32)

    def new_input(self, shape, dtype=np.float32, sample=None):
        """Inputs share a dynamic dimension by name."""
        assume(all(own[0] <= own[1] <= own[2] for own in shape))  # A slice can shrink as its source grows.
        sizes = [
            own[0] if is_fixed(own) else (self._dynamic.setdefault(own, f"n{len(self._dynamic)}"), *own)
            for own in shape
        ]
        return Tensor(self.net.input(*sizes, dtype=dtype, sample=sample or self.quarters), shape, dtype, exact=True)

    def pick(self, suits=lambda _: True, *, dtype=np.float32, ranks=range(_MOST_RANK + 1)):
        """A tensor that is there already, most often the newest. With `dtype` None, of any type."""
        found = [
            own for own in reversed(self.tensors) if dtype in (None, own.dtype) and own.rank in ranks and suits(own)
        ]
        return found and (self.choice(found) if self.chance(3) else found[0])

    def axis(self, tensor, suits=lambda _: True):
        axes = [axis for axis in reversed(range(tensor.rank)) if suits(tensor.shape[axis])]
        return self.choice(axes) if axes else None

    def sizes_of(self, tensor, axes):
        return self.net.Gather(self.net.Shape(tensor.name), np.array(axes, np.int64))

    def grow(self, layers):
        """The names of the outputs: the last result, each that nothing reads, and a few that something does."""
        rank = self.choice((4, 3, 2, 4, 4, 3, 1, 5))
        self.tensors.append(self.new_input(self.large_shape(rank) if self.is_large else self.shape(rank)))
        for _ in range(layers):
            nodes = len(self.net.nodes)
            made = self.choice(LARGE_LAYERS if self.is_large else LAYERS)(self) or []
            made = [made] if isinstance(made, Tensor) else made
            if made and all(self.fits(*own.shape) for own in made):
                self.tensors += made
            else:
                del self.net.nodes[nodes:]
        read = {name for node in self.net.nodes for name in node.input} - {self.tensors[-1].name}
        outputs = [own.name for own in self.tensors if own.name not in read or self.chance(8)]
        outputs += [self.choice(outputs)] if self.chance(6) else []
        return [self.net.Identity(name) for name in outputs]
