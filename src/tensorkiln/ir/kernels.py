"""Fused kernels: what the passes hand to a back end. They hold no names or data, so equal layers are equal."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tensorkiln.dtypes import DType
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import binding
from tensorkiln.ir.packed_weights import Encoding, Parts
from tensorkiln.ir.primitives import Arithmetic, Sequences
from tensorkiln.ir.scalars import Load, Reduction, Scalar, Store
from tensorkiln.ir.sizes import Axis, Shape, Size

# Masked lanes of the last tile run a little past the end, and their indices must not overflow either.
_LARGEST_NARROW_INDEX = 2**31 - 2**24
MOST_GEMV_ROWS = 16
_GEMV_DEPTHS = range(64, 2**15 + 1)


@dataclass(frozen=True)
class Slot:
    """A buffer, as a kernel sees it. Loads and stores name slots by number."""

    dtype: DType
    shape: Shape
    """The dimensions in memory order."""
    constant: bool = False

    @property
    def most_bytes(self) -> int:
        return math.prod(max(sizes.high(size), 0) for size in self.shape) * self.dtype.itemsize

    @property
    def typical_bytes(self) -> int:
        return math.prod(max(sizes.typical(size), 0) for size in self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Kernel:
    slots: tuple[Slot, ...]
    store: Store

    def __getstate__(self) -> dict[str, object]:
        """Kernels are sent to workers. With the nodes first, operands before users, pickling never recurses deeply."""
        return {"nodes": self.nodes, **self.__dict__}

    @property
    def all_axes(self) -> tuple[Axis, ...]:
        raise NotImplementedError

    @property
    def stores(self) -> tuple[Store, ...]:
        """Each is to a slot of its own, and `store` is the last."""
        return (*self.extra_stores, self.store)

    @functools.cached_property
    def extra_stores(self) -> tuple[Store, ...]:
        return tuple(node.store for node in self.nodes if isinstance(node, scalars.AlsoStoring))

    @property
    def expressions(self) -> tuple[Scalar, ...]:
        return (self.store.value, self.store.address)

    @functools.cached_property
    def nodes(self) -> list[Scalar]:
        return list(scalars.walk(*self.expressions))

    @property
    def loads(self) -> list[Load]:
        """Every access to memory, the stores' included."""
        return [*(store.address for store in self.extra_stores), *(own for own in self.nodes if isinstance(own, Load))]

    @property
    def reductions(self) -> list[Reduction]:
        """The reductions, each after those that it uses."""
        return [node for node in self.nodes if isinstance(node, Reduction)]

    @functools.cached_property
    def needs_wide_indices(self) -> bool:
        """Whether 32 bits may be too few to count its elements, which rules out TMA."""
        reach = [math.prod(map(sizes.high, slot.shape)) for slot in self.slots]
        reach += [sizes.high(axis.extent) for axis in self.all_axes]
        reach += [sizes.high(reduction.length) for reduction in self.reductions]
        others = (index for node in self.nodes for index in node.indices[isinstance(node, Load) :])
        reach += [max(sizes.high(index), -sizes.low(index)) for index in others]
        return max(reach) > _LARGEST_NARROW_INDEX

    @functools.cached_property
    def typical_extents(self) -> tuple[int, ...]:
        """Of `all_axes`, for cost models."""
        return tuple(max(sizes.typical(axis.extent), 1) for axis in self.all_axes)

    @functools.cached_property
    def typical_bytes(self) -> int:
        """Each element counts once. A kernel may touch little of a buffer, such as a table's rows or a joined part."""
        touched: collections.Counter[int] = collections.Counter()
        for load in self.loads:
            extents = (axis.extent for axis in sizes.variables(load.offset) if isinstance(axis, Axis))
            touched[load.buffer] += math.prod(max(sizes.typical(own), 0) for own in extents) * load.dtype.itemsize
        return sum(min(size_bytes, self.slots[slot].typical_bytes) for slot, size_bytes in touched.items())

    @functools.cached_property
    def fingerprint(self) -> str:
        """Text that differs whenever the kernels do, and is the same in every process."""
        slots = [(slot.dtype, sizes.fingerprint(*slot.shape), slot.constant) for slot in self.slots]
        return f"{slots}{[node.key for node in self.expressions]}{sizes.fingerprint(*self.all_axes)}{self._form}"

    @property
    def _form(self) -> object:
        """What the fingerprint needs beyond the slots, expressions and axes."""
        raise NotImplementedError


@dataclass(frozen=True)
class LoopKernel(Kernel):
    """The store, for all values of `axes` and `row`, both in the order of the result's memory.

    A map has no reductions. Otherwise the reductions depend on `axes` alone, and are shared along the `row`.

    With `steps`, it works in place: for each value of `axes`, all of that is done once a step, in order, and the
    store's value may read what earlier steps stored.
    """

    axes: tuple[Axis, ...]
    row: tuple[Axis, ...] = ()
    steps: tuple[Axis, ...] = ()

    @property
    def all_axes(self) -> tuple[Axis, ...]:
        return self.axes + self.steps + self.row

    @property
    def _form(self) -> object:
        return len(self.row), len(self.steps)

    def coalesced(self) -> LoopKernel:
        """The same kernel with its innermost axes joined as far as they run through memory as one."""
        values: dict[sizes.Atom, Size] = {}

        def join(name: str, axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
            count = contiguous_tail(axes, self.nodes)
            if count < 2:
                return axes
            whole, recovered = joined(name, axes[-count:])
            values.update(recovered)
            return (*axes[:-count], whole)

        axes, row = join("inner", self.axes), join("row", self.row)
        joined_axes = {reduction.axes: join("terms", reduction.axes) for reduction in self.reductions}

        def rebuild_reduction(node: Scalar) -> Scalar | None:
            if not isinstance(node, Reduction):
                return None
            return Reduction(node.dtype, node.function, joined_axes[node.axes], rewriter.scalar(node.body))

        rewriter = scalars.Substitution(values, replace=rebuild_reduction)
        return LoopKernel(self.slots, rewriter.store(self.store), axes, row, self.steps)


@dataclass(frozen=True)
class SuppressionKernel(LoopKernel):
    """The rounds of `primitives.Suppress`, as steps over rows of states. Its one reduction is the first that waits."""


@dataclass(frozen=True)
class RowKernel(Kernel):
    """Accumulator[axes, place] is made from `term` at all values of `along`, and feeds an epilogue."""

    axes: tuple[Axis, ...]
    """In the order of the terms' memory."""
    along: Axis
    place: Axis
    term: Scalar

    @property
    def all_axes(self) -> tuple[Axis, ...]:
        return (*self.axes, self.along, self.place)

    @property
    def expressions(self) -> tuple[Scalar, ...]:
        return (self.term, *super().expressions)

    def store_of(self, result: Scalar, place: Size) -> Store:
        """The epilogue, for a result at that place. It stores nothing beyond the last place."""
        limits, replace = {self.place: self.place.extent - 1 - place}, scalars.replacing(scalars.Accumulator, result)
        return scalars.Substitution({self.place: place}, limits, replace).store(self.store)

    def as_loops(self) -> LoopKernel:
        """The same by definition, with quadratic work but no workspace."""
        raise NotImplementedError


@dataclass(frozen=True)
class ScanKernel(RowKernel):
    """The accumulator combines the terms up to its place."""

    function: Function

    @property
    def _form(self) -> object:
        return self.function.name

    def as_loops(self) -> LoopKernel:
        dtype = self.term.dtype
        identity = scalars.literal(self.function.identity(dtype), dtype)
        counted = scalars.choose([self.place - self.along], self.term, identity)
        total = Reduction(dtype, self.function, (self.along,), counted)
        return LoopKernel(self.slots, self.store_of(total, self.place), (*self.axes, self.place))


@dataclass(frozen=True)
class SortKernel(RowKernel):
    """The accumulator is the term whose rank is its place. Terms are signed integers of up to `bits` bits."""

    bits: int

    @property
    def _form(self) -> object:
        return self.bits

    def as_loops(self) -> LoopKernel:
        """Each term counts those that go before it."""
        rival = Axis("rival", self.along.extent)
        other = scalars.Substitution({self.along: rival}).scalar(self.term)
        tests = (scalars.apply(function, other, self.term) for function in (Function.LESS_EQUAL, Function.LESS))
        precedes = scalars.choose([self.along - 1 - rival], *(scalars.cast(test, DType.INT32) for test in tests))
        rank = scalars.Lookup(Reduction(DType.INT32, Function.ADD, (rival,), precedes), self.along.extent)
        return LoopKernel(self.slots, self.store_of(self.term, rank), (*self.axes, self.along))


@dataclass(frozen=True)
class PackedOperand:
    """A GEMM's packed weights, with a row for each `batch` and `n`. Tactics ask for no packing of them."""

    encoding: Encoding
    loads: Parts[Load]
    """Of the word, the scale and the zero point at `n` and `k`."""


@dataclass(frozen=True)
class Contraction(Kernel):
    """A GEMM or implicit GEMM: Accumulator[batch, m, n] is the sum over tap and k of left * right.

    `left` never depends on n nor `right` on m. Along k, `left` has a fixed stride and its conditions don't
    change. With `has_weights`, `right` reads a constant [batch, n, tap, k], which tactics pack as they like.
    """

    batch: Axis
    m: Axis
    n: Axis
    tap: Axis
    k: Axis
    left: Load
    right: Load
    arithmetic: Arithmetic
    has_weights: bool
    plane: tuple[Size, Size, Size] | None = None
    """The images, height and width that `m` counts, in a 3x3 convolution with no groups, strides or dilation."""
    left_prologue: Scalar | None = None
    """Elementwise work on `left`, whose result is multiplied in its place. Only for back ends that ask for it."""
    right_prologue: Scalar | None = None
    """The same for `right`, such as dequantising it."""
    packed: PackedOperand | None = None
    """With it, there is one tap, `right` loads a word of codes, and `right_prologue` decodes a weight."""

    @property
    def has_prologue(self) -> bool:
        return bool(self.left_prologue or self.right_prologue)

    @functools.cached_property
    def column_run(self) -> int:
        """How many neighbouring columns its epilogue needs to have at once."""
        return scalars.RUN if any(isinstance(node, scalars.RunSum) for node in self.nodes) else 1

    @property
    def has_folded_norm(self) -> bool:
        """Its epilogue then sums along rows, so it can't be left to a kernel that adds up the parts of a split."""
        return self.column_run > 1 or bool(scalars.reductions_of(self.store))

    @functools.cached_property
    def tap_masks(self) -> Shape:
        """The conditions of `left` that hide a tap from every row of some batch."""
        axes = {self.batch, self.tap}
        return tuple(own for own in self.left.conditions if {self.batch} <= sizes.variables(own) <= axes)

    def has_tap(self, batch: Size, tap: Size) -> Size:
        """0 where a tap is masked in every row, as in some phases of a transposed convolution; else 1."""
        values = binding((self.batch, self.tap), (batch, tap))
        return sizes.product(sizes.clamp(sizes.substitute(own, values) + 1, 0, 1) for own in self.tap_masks)

    @functools.cached_property
    def unmasked_share(self) -> float:
        """Of the taps, for cost models."""
        if self.has_tap(self.batch, self.tap) == 1:
            return 1
        batch, _, _, taps, _ = self.typical_extents
        places = itertools.product(range(batch), range(taps))
        return statistics.fmean(sizes.typical(self.has_tap(*place)) for place in places)

    @functools.cached_property
    def demand(self) -> Size:
        """For each `batch` and `m`, 0 if the epilogue drops the accumulator, as for an expert that a token didn't pick.

        Tactics may skip those sums. It is just 1, unless data decide that for each batch.
        """
        for node in () if self.extra_stores or self.batch.extent == 1 else scalars.walk(self.store.value):
            if isinstance(node, scalars.Apply) and node.function is Function.WHERE:
                test, *branches = node.arguments
                is_by_row = {self.batch} <= test.variables <= {self.batch, self.m} and scalars.loads(test)
                for holds, branch in zip((1, 0), branches, strict=True) if is_by_row else ():
                    rest = scalars.Substitution({}, replace=scalars.swapping({node: branch})).scalar(self.store.value)
                    if not any(isinstance(own, scalars.Accumulator) for own in scalars.walk(rest, test)):
                        found = scalars.Lookup(scalars.cast(test, DType.INT32), 2)
                        return 1 - found if holds else found
        return 1

    @property
    def operands(self) -> tuple[Scalar, Scalar]:
        return self.left_prologue or self.left, self.right_prologue or self.right

    @property
    def all_axes(self) -> tuple[Axis, ...]:
        return (self.batch, self.m, self.n, self.tap, self.k)

    @property
    def expressions(self) -> tuple[Scalar, ...]:
        return (*self.operands, *super().expressions)

    @property
    def _form(self) -> object:
        form = self.arithmetic, self.has_weights, self.plane and sizes.fingerprint(*self.plane)
        return (*form, self.packed.encoding) if self.packed else form


@dataclass(frozen=True)
class CellKernel(Contraction):
    """A step of a recurrent layer. Its taps are its gates, which are not summed: each has its own accumulator, `Gate`.

    It has weights, and `left` does not depend on the tap. The epilogue stores every new state.
    """


@dataclass(frozen=True)
class Matrix:
    """A GEMV's weights at `n` and `k`: a load of a constant [n, k], or the decoding of `packed` ones."""

    value: Scalar
    packed: PackedOperand | None


@dataclass(frozen=True)
class GemvKernel(Contraction):
    """A GEMM of few rows by weights, with one tap, and one batch unless it has a `demand`.

    Its prologue may have a norm's sums over each row. The epilogue may use a second sum of the same data, the
    `SideAccumulator`. That is with the `side` weights, as in a gated MLP; or with its own weights at the `partner` of
    its column, as in a rotary embedding.
    """

    side: Matrix | None = None
    distance: int = 0
    """Between partners, which are in the two halves of each run of twice this many columns."""

    @staticmethod
    def of(kernel: Kernel, *, any_rows: bool = False) -> GemvKernel | None:
        """The same kernel, if it is such a GEMM at the typical sizes, or would be with fewer rows."""
        if type(kernel) is not Contraction:
            return kernel if isinstance(kernel, GemvKernel) else None
        _, m, _, _, k = kernel.typical_extents
        is_plain = kernel.packed or (kernel.has_weights and not kernel.right_prologue)
        is_single = kernel.batch.extent == 1
        is_matmul = kernel.tap.extent == 1 and not kernel.left.conditions and (is_single or kernel.demand != 1)
        is_float = kernel.arithmetic.operands.bits >= 16 and kernel.arithmetic.accumulator is DType.FLOAT32
        is_short = ((any_rows and is_single) or m <= MOST_GEMV_ROWS) and k in _GEMV_DEPTHS
        if is_plain and is_matmul and is_float and is_short and not (kernel.reductions or kernel.has_folded_norm):
            return GemvKernel(**{own.name: getattr(kernel, own.name) for own in dataclasses.fields(kernel)})
        return None

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        """One for each sum."""
        own = Matrix(self.operands[1], self.packed)
        return (own, self.side or own) if self.side or self.distance else (own,)

    @property
    def weight_bits(self) -> int:
        return self.packed.encoding.code.bits if self.packed else self.right.dtype.bits

    @property
    def units(self) -> int:
        """Its columns, or its pairs of them."""
        return sizes.high(self.n.extent) // (2 if self.distance else 1)

    @property
    def partner(self) -> Size:
        return self.n + self.distance * (1 - 2 * (self.n // self.distance % 2)) if self.distance else self.n

    def columns_of(self, unit: Size) -> Shape:
        """Of each of the `matrices`."""
        if not self.distance:
            return (unit,) * len(self.matrices)
        first = unit // self.distance * 2 * self.distance + unit % self.distance
        return first, first + self.distance

    @property
    def expressions(self) -> tuple[Scalar, ...]:
        return (*super().expressions, self.matrices[-1].value)

    @property
    def _form(self) -> object:
        return super()._form, self.distance


@dataclass(frozen=True)
class FusedKernel(Kernel):
    """Kernels that hand their results on without a trip through memory. The first is a GEMM with weights.

    Results that nothing else reads are `hidden`: the members number those slots on from the fused kernel's own.
    """

    @property
    def members(self) -> tuple[Kernel, ...]:
        raise NotImplementedError

    @property
    def gemms(self) -> list[Contraction]:
        return [member for member in self.members if isinstance(member, Contraction)]

    @property
    def hidden(self) -> tuple[Slot, ...]:
        return self.members[0].slots[len(self.slots) :]

    @property
    def arithmetic(self) -> Arithmetic:
        return self.gemms[0].arithmetic

    @property
    def stores(self) -> tuple[Store, ...]:
        return tuple(member.store for member in self.members if member.store.buffer < len(self.slots))

    @property
    def all_axes(self) -> tuple[Axis, ...]:
        return (self.gemms[0].m, *(axis for own in self.gemms for axis in (own.n, own.tap, own.k)))

    @property
    def expressions(self) -> tuple[Scalar, ...]:
        return tuple(expression for member in self.members for expression in member.expressions)

    @property
    def loads(self) -> list[Load]:
        return [load for load in super().loads if load.buffer < len(self.slots)]


@dataclass(frozen=True)
class Chain(FusedKernel):
    """Back-to-back GEMMs over the rows `m`. The `head` makes the left operand of the `side` or the `body`. The body's
    epilogue reads the side's result at its own element, and its result is the left operand of the `tail`.
    """

    head: Contraction | None
    side: Contraction | None
    body: Contraction
    tail: Contraction | None

    @property
    def members(self) -> tuple[Kernel, ...]:
        return tuple(filter(None, (self.head, self.side, self.body, self.tail)))

    @property
    def _form(self) -> object:
        return [own and own.fingerprint for own in (self.head, self.side, self.body, self.tail)]

    @property
    def middle(self) -> list[Contraction]:
        return [member for member in (self.side, self.body) if member]

    def is_fed(self, member: Contraction) -> bool:
        """Whether the head makes its left operand."""
        return self.head is not None and member.left.buffer == self.head.store.buffer


@dataclass(frozen=True)
class Pooled(FusedKernel):
    """A convolution, and a pool that takes the maxima of its results in windows that lie two pixels apart."""

    conv: Contraction
    pool: LoopKernel
    """Its axes end with the height, the width and the channel."""
    plane: tuple[int, int]
    """The height and width of the convolution's result."""
    window: tuple[int, int]
    padding: tuple[int, int]
    """Above and to the left. No window holds padding alone."""

    @property
    def members(self) -> tuple[Kernel, ...]:
        return self.conv, self.pool

    @property
    def _form(self) -> object:
        return self.conv.fingerprint, self.pool.fingerprint, self.plane, self.window, self.padding


@dataclass(frozen=True)
class AttentionKernel(Kernel):
    """Accumulator[batch, m, n] is the mean over `key` of `values`, weighted by the softmax of `score`.

    The score is an expression in Dot[batch, m, key], the sum over `depth` of queries * keys. It is never stored.
    The extents of `depth` and `n` are static.
    """

    batch: Axis
    m: Axis
    key: Axis
    depth: Axis
    n: Axis
    queries: Load
    keys: Load
    values: Load
    score: Scalar
    arithmetic: Arithmetic
    zeroes_undefined_rows: bool
    key_range: tuple[Size, Size] | None = None
    """For each `batch` and `m`, the start and stop of the keys outside which the score is -inf, so that tactics may
    skip those. Neither falls as `m` grows.
    """
    sequences: Sequences | None = None
    spans: tuple[Load, ...] = ()
    """Along an axis of the sequences, the start and stop of each one's queries, and of its keys."""

    @functools.cached_property
    def typical_extents(self) -> tuple[int, ...]:
        """With packed sequences, the keys are those that one query sees."""
        batch, m, keys, depth, n = (max(sizes.typical(axis.extent), 1) for axis in self.all_axes)
        if own := self.sequences:
            keys = min(sizes.ceil_divide(keys, sizes.typical(own.count)), sizes.typical(own.most_keys))
        return batch, m, keys, depth, n

    def keys_for(self, batch: Size, first: Size, count: int) -> tuple[Size, Size]:
        """The start and stop of the keys that any of `count` queries, from `first` on, attends to."""
        rows = first, sizes.minimum(first + count, self.m.extent) - 1
        start, stop = (
            sizes.clamp(scalars.Substitution({self.batch: batch, self.m: row}).size(bound), 0, self.key.extent)
            for bound, row in zip(self.key_range or (0, self.key.extent), rows, strict=True)
        )
        return start, stop

    @property
    def all_axes(self) -> tuple[Axis, ...]:
        return (self.batch, self.m, self.key, self.depth, self.n)

    @property
    def expressions(self) -> tuple[Scalar, ...]:
        bounds = (scalars.Index(DType.INT64, bound) for bound in self.key_range or ())
        return (self.queries, self.keys, self.values, self.score, *bounds, *self.spans, *super().expressions)

    @property
    def _form(self) -> object:
        form = self.arithmetic, self.zeroes_undefined_rows
        own = self.sequences
        return (*form, sizes.fingerprint(own.count, own.most_queries, own.most_keys), own.is_whole) if own else form


def joined(name: str, axes: Sequence[Size]) -> tuple[Axis, dict[sizes.Atom, Size]]:
    """One axis that runs over all of `axes`, row-major, and the substitution that recovers them from it."""
    real = [axis for axis in axes if isinstance(axis, Axis)]
    extents = [axis.extent for axis in real]
    whole = Axis(name, sizes.product(extents))
    return whole, binding(real, sizes.split_index(whole, extents))


def contiguous_tail(axes: Sequence[Axis], nodes: Iterable[Scalar]) -> int:
    """How many of the last `axes` can be joined into one without adding a division to any index."""
    # A lookup is one number to the index that holds it. Its own loads are among the nodes.
    indices = [
        sizes.substitute(index, {atom: 0 for atom in sizes.atoms(index) if isinstance(atom, scalars.Lookup)})
        for node in nodes
        for index in node.indices
    ]
    count = min(len(axes), 1)
    while count < len(axes):
        whole, values = joined("joined", axes[-count - 1 :])
        moved = (sizes.recombine(sizes.substitute(index, values)) for index in indices)
        if any(sizes.stride_along(index, whole) is None for index in moved):
            break
        count += 1
    return count
