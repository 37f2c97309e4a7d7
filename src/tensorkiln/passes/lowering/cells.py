"""A loop's body as one kernel, where it is a recurrent cell: a GEMM of a state, and elementwise work on its gates.

Every CTA reads the whole of the old state, so none may overwrite it. Each state has two halves, used in turn.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.ir import control, primitives, scalars, sizes
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.kernels import CellKernel, Slot
from tensorkiln.ir.scalars import Load, Scalar, Store
from tensorkiln.ir.sizes import Axis, Shape
from tensorkiln.ir.steps import Buffer, Call
from tensorkiln.passes.lowering.inlining import Inliner
from tensorkiln.passes.lowering.layout import expression_cost
from tensorkiln.passes.lowering.placement import Placement, dense

_MOST_GATES, _LONGEST_CELL = 8, 256
_LIGHT = (
    primitives.Input,
    primitives.Constant,
    primitives.SizeTensor,
    primitives.Iota,
    primitives.Elementwise,
    primitives.Reindex,
)


@dataclass(frozen=True)
class Cell:
    call: Call
    pairs: list[tuple[int, Buffer]]
    """Each carried value's place and buffer, of which iteration n reads half n % 2. The one that is multiplied may
    come again, in the GEMM's type.
    """


def fuse_cell(loop: control.Loop, graph: Graph, operands: Sequence[Buffer], results: Sequence[Buffer]) -> Cell | None:
    """`graph` is the loop's body. Exact, except that the gates are not rounded to half precision on their way."""
    matmul = _only_matmul(graph)
    if matmul is None or any(shape != matmul.operands[0].shape for _, shape in loop.results[: loop.carried]):
        return None
    state, weights = matmul.operands
    assert isinstance(state.primitive, primitives.Input)
    assert weights.array is not None
    assert isinstance(matmul.primitive, primitives.MatMul)
    *outer, rows, width = state.shape
    gates = sizes.floor_divide(matmul.shape[-1], width)
    if not isinstance(gates, int) or gates > _MOST_GATES or gates * width != matmul.shape[-1]:
        return None
    arithmetic, multiplied = matmul.primitive.arithmetic, int(state.primitive.name)
    if multiplied >= loop.carried:
        return None
    types = [*enumerate(dtype for dtype, _ in loop.results[: loop.carried]), (multiplied, arithmetic.operands)]
    pairs = {key: Buffer(Slot(key[1], (2, *state.shape))) for key in types}
    size, turn = sizes.product(state.shape), loop.counter
    placements = {
        value: dense(Buffer(Slot(value.dtype, value.shape, constant=True), value.array), value)
        for value in graph.values()
        if value.array is not None
    }
    for name, value in graph.inputs.items():
        pair = pairs.get((int(name), value.dtype))
        placements[value] = dense(pair, value, turn % 2 * size) if pair else dense(operands[int(name)], value)
    batch, m, n = Axis("batch", sizes.product(outer)), Axis("m", rows), Axis("n", width)
    tap, k = Axis("tap", gates), Axis("k", width)
    group, row, column, gate, depth = (0 if axis.extent == 1 else axis for axis in (batch, m, n, tap, k))
    index = (*sizes.split_index(group, outer), row, column)
    inliner = _CellInliner(matmul, placements, {(*index[:-1], at * width + column): at for at in range(gates)})
    targets = [(at, pair, (turn + 1) % 2) for (at, _), pair in pairs.items()]
    targets += [(at, results[at], turn) for at in range(loop.carried, len(results))]
    stores: list[Store] = []
    for at, target, part in targets:
        element = scalars.cast(inliner.element(graph.outputs[str(at)], index), target.slot.dtype)
        stores.append(
            Store(inliner.slot(target, is_result=True), dense(target, state, part * size).offset(index), element)
        )
    if inliner.mixes_elements:
        return None
    slot = Slot(arithmetic.operands, (batch.extent, width, gates, width), constant=True)
    by_gate = weights.array.reshape(sizes.high(batch.extent), sizes.high(width), gates, -1)
    packed = inliner.slot(Buffer(slot, np.transpose(by_gate, (0, 3, 2, 1))))
    right = Load(slot.dtype, packed, sizes.flatten_index((group, column, gate, depth), slot.shape))
    data = pairs[multiplied, slot.dtype]
    left = Load(slot.dtype, inliner.slot(data), dense(data, state, turn % 2 * size).offset((*index[:-1], depth)))
    *others, store = stores
    for other in others:
        store = dataclasses.replace(store, value=scalars.AlsoStoring(store.value.dtype, store.value, other))
    slots = tuple(buffer.slot for buffer in inliner.buffers)
    kernel = CellKernel(slots, store, batch, m, n, tap, k, left, right, arithmetic, has_weights=True)
    result = f"{store.value.dtype}{sizes.show(state.shape)}"
    return Cell(
        Call(kernel, inliner.buffers, tuple(inliner.layers), "matmul", result),
        [(at, pair) for (at, _), pair in pairs.items()],
    )


def _only_matmul(graph: Graph) -> Value | None:
    """If it is of an input by weights, and all else is light work whose results have that input's shape."""
    values = graph.values()
    heavy = [value for value in values if not isinstance(value.primitive, _LIGHT)]
    if len(heavy) != 1 or graph.guards or sum(map(expression_cost, values)) > _LONGEST_CELL:
        return None
    (matmul,) = heavy
    if not isinstance(matmul.primitive, primitives.MatMul) or not matmul.operands[0].dtype.is_float:
        return None
    state, weights = matmul.operands
    is_simple = isinstance(state.primitive, primitives.Input) and weights.array is not None
    fits = state.shape[:-2] == weights.shape[:-2] and state.shape[-1] == weights.shape[-2]
    return matmul if is_simple and fits and all(own.shape == state.shape for own in graph.outputs.values()) else None


class _CellInliner(Inliner):
    """`gates` numbers the matmul's elements that the kernel has at hand."""

    def __init__(self, matmul: Value, placements: Mapping[Value, Placement], gates: Mapping[Shape, int]) -> None:
        super().__init__(matmul, placements, {})
        self._gates = gates
        self.mixes_elements = False

    def _compute(self, value: Value, index: Shape, conditions: Shape) -> Scalar:
        if value is not self._root:
            return super()._compute(value, index, conditions)
        self.mixes_elements |= index not in self._gates
        return scalars.Gate(value.dtype.computed_as, self._gates.get(index, 0))
