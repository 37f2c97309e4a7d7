"""Online softmax that seldom looks for a row's maximum, and so seldom rescales its accumulator.

Any reference serves as well as the largest score, while the weights fit their type. So a block is weighed by the
reference from before, and only if its weights' sums come out too large does a warp do it again in the usual way.
FlashAttention-4 skips the rescaling likewise, but still finds each maximum.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from tensorkiln.backends.cuda.printers.gluon_printer import GluonPrinter
from tensorkiln.backends.cuda.printers.triton_printer import side_effect
from tensorkiln.backends.cuda.tile.online_softmax import OnlineSoftmax, Run, Tiles
from tensorkiln.backends.printer import Operand
from tensorkiln.dtypes import DType
from tensorkiln.ir.functions import Function
from tensorkiln.ir.kernels import AttentionKernel
from tensorkiln.ir.sizes import Size

FRAGMENT_COLUMNS = 8
"""Of an accumulator, these many hold four values of each thread."""
_FLOAT = DType.FLOAT32
_LARGEST_SUM = 2.0**15


class LazySoftmax(OnlineSoftmax):
    """For wgmma's accumulators. Its weights are `paired`, and each thread keeps its own part of their total."""

    _printer: GluonPrinter

    def __init__(
        self,
        printer: GluonPrinter,
        kernel: AttentionKernel,
        batch: Size,
        queries: Run,
        columns: int,
        *,
        speculates: bool,
    ) -> None:
        """Unless it `speculates`, which takes more registers, every block is weighed in the usual way."""
        super().__init__(printer, kernel, batch, queries, columns)
        self._speculates = speculates
        self._parts = printer.variable(0, _FLOAT, (queries.length, FRAGMENT_COLUMNS))
        self._slope, self._offset = (printer.variable(0, _FLOAT, (queries.length, 1)) for _ in range(2))

    def weigh_first(self, tiles: Tiles) -> list[Operand]:
        scores = self._scores(tiles)
        weights, sums = self._weights(scores, *self._new_line(self._raise_largest(scores)[0]))
        self._printer.write(f"{self._parts} = {sums}")
        return self._paired(weights)

    def weigh_next(self, tiles: Tiles, free_accumulator: Callable[[], None] = lambda: None) -> list[Operand]:
        """The accumulator may be in use until that is called. ptxas serialises a wgmma that runs across the branch."""
        printer, scores = self._printer, self._scores(tiles)
        if self._speculates:
            hoped, sums = self._weights(scores, printer.current(self._slope), printer.current(self._offset))
            margin = self._warps_margin(sums)
            free_accumulator()
            kept = [printer.current(own) for own in (*self._paired(hoped), sums)]
            with printer.if_negative(margin):
                # The printer would hoist work on the scores themselves out of the branch.
                again = self._rescale(list(map(printer.current, scores)), lambda: None)
                printer.write(*(f"{old} = {new}" for old, new in zip(kept, again, strict=True)))
        else:
            kept = self._rescale(scores, free_accumulator)
        printer.write(f"{self._parts} = {self._parts} + {kept.pop()}")
        return [printer.current(own) for own in kept]

    def _rescale(self, scores: Sequence[Operand], free_accumulator: Callable[[], None]) -> list[Operand]:
        """The usual way. Gives the weights, and then their sums."""
        shift, decay = self._raise_largest(scores)
        weights, sums = self._weights(scores, *self._new_line(shift))
        free_accumulator()
        self._printer.write(f"{self._parts} = {self._parts} * {decay}", f"{self.accumulator} = {self.decayed(decay)}")
        return [*self._paired(weights), sums]

    def normalised(self) -> Operand:
        printer = self._printer
        printer.write(f"{self.total} = {printer.reduce_rows(Function.ADD, printer.current(self._parts))}")
        return super().normalised()

    def _new_line(self, shift: Operand) -> tuple[Operand, Operand]:
        """A row that has seen no key has no reference, and its next weights are made to overflow."""
        slope, offset = self._line(shift)
        unless_masked = f'tl.where({self.largest} == float("{-math.inf}"), float("{math.inf}"), {offset})'
        self._printer.write(f"{self._slope} = {slope}", f"{self._offset} = {unless_masked}")
        return slope, offset

    def _weights(self, scores: Sequence[Operand], slope: Operand, offset: Operand) -> tuple[list[Operand], Operand]:
        printer = self._printer
        weights = [self._power(own, slope, offset) for own in scores]
        fragments = (own for tile in weights for own in printer.split_columns(tile, tile.shape[1] // FRAGMENT_COLUMNS))
        sums = functools.reduce(functools.partial(printer.apply, Function.ADD), map(printer.laid_out, fragments))
        return weights, sums

    def _paired(self, weights: Sequence[Operand]) -> list[Operand]:
        printer, dtype = self._printer, self._kernel.arithmetic.operands
        return [printer.paired(printer.cast(printer.current(tile), dtype)) for tile in weights]

    def _warps_margin(self, sums: Operand) -> Size:
        """Negative in the warps where any is too large, or NaN. A branch on it must hold no barrier.

        Triton can't reduce a tile to a number for each warp, so a vote is carried from one piece of PTX to the next.
        """
        tests = " ".join(f"setp.gtu.or.f32 any, ${4 + own}, {_LARGEST_SUM}, any;" for own in range(4))
        voting = f'"{{ .reg .pred any; mov.pred any, 0; {tests} vote.sync.any.pred any, any, -1;"'
        self._printer.write(f'tl.inline_asm_elementwise({voting}, "=r,=r,=r,=r,f,f,f,f", [{sums}], tl.int32, False, 4)')
        vote = self._printer.current(Operand(side_effect("selp.b32 $0, 1, 0, any; }"), DType.INT32))
        return -self._printer.index(vote, 2)
