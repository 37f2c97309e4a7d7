"""Bitonic networks on the rows of a tile, in registers.

A stage compares the keys whose positions differ in one bit. The tile is laid out so that this bit numbers a thread's
registers; each change of layout, through shared memory, serves as many stages as there are such bits.
"""

from __future__ import annotations

from tensorkiln.backends.cuda.printers.gluon_printer import GluonPrinter
from tensorkiln.backends.cuda.printers.triton_printer import type_of
from tensorkiln.backends.printer import Operand
from tensorkiln.ir.functions import Function
from tensorkiln.ir.sizes import Size

_LANE_BITS = 5


def log2(power: int) -> int:
    return power.bit_length() - 1


class Network:
    """Tiles have `rows` rows. All sides are powers of two."""

    def __init__(self, printer: GluonPrinter, rows: int, warps: int) -> None:
        self._printer, self._rows, self._thread_bits = printer, rows, _LANE_BITS + log2(warps)
        self._layout, self._held = "", list[int]()

    def _register_bits(self, width: int) -> int:
        return max(log2(self._rows * width) - self._thread_bits, 1)

    def _use_layout(self, width: int, held: list[int]) -> None:
        """The `held` bits of a key's row-major position number its register, and the others its lane and warp."""
        bases = [[(1 << bit) // width, (1 << bit) % width] for bit in range(log2(self._rows * width))]
        threads = [own for bit, own in enumerate(bases) if bit not in held] + [[0, 0]] * self._thread_bits
        levels = [bases[bit] for bit in held], threads[:_LANE_BITS], threads[_LANE_BITS : self._thread_bits]
        layout = f"gl.DistributedLinearLayout({', '.join(map(str, levels))}, [], {[self._rows, width]})"
        self._layout, self._held = self._printer.use_layout(layout), held

    def coalesced_lanes(self, width: int, vector: int = 1) -> tuple[Size, Size]:
        """The positions down and across a tile that is to be loaded or stored. A thread has runs of `vector` keys."""
        bits, count = log2(self._rows * width), self._register_bits(width)
        low = min(log2(vector), count)
        self._use_layout(width, [*range(low), *range(bits - count + low, bits)])
        return self._printer.lanes(self._rows, down=True), self._printer.lanes(width, down=False)

    def laid_out(self, keys: Operand) -> Operand:
        return self._printer.emit(f"gl.convert_layout({keys}, {self._layout})", keys.dtype, keys)

    def least(self, keys: Operand, count: int) -> Operand:
        """That many of each row, in order. Once runs are that long, each pair of them gives up its greater half."""
        for level in range(1, log2(count) + 1):
            keys = self.merged(keys, 1 << level)
        while (width := keys.shape[1]) > count:
            one, other = self._pairs(self._holding(keys, log2(count)), log2(count))
            keys = self._reshaped(f"tl.minimum({one}, {other})", one, width // 2)
            self._held = []
            keys = self.merged(keys, count)
        return keys

    def merged(self, keys: Operand, run: int) -> Operand:
        """With its bitonic runs of that length sorted: upwards and downwards in turn."""
        printer, width = self._printer, keys.shape[1]
        keys = self._reversing(self._holding(keys, log2(run) - 1), run)
        for bit in reversed(range(log2(run))):
            one, other = self._pairs(self._holding(keys, bit), bit)
            least = printer.apply(Function.MINIMUM, one, other)
            # For 64 bits, a maximum would compare them a second time.
            greatest = f"{one} ^ {other} ^ {least}" if keys.dtype.bits > 32 else f"tl.maximum({one}, {other})"
            keys = self.laid_out(self._reshaped(f"gl.permute(gl.join({least}, {greatest}), (0, 2, 1))", least, width))
        return self._reversing(keys, run)

    def _holding(self, keys: Operand, bit: int) -> Operand:
        if bit not in self._held:
            count = self._register_bits(keys.shape[1])
            lowest = max(bit + 1 - count, 0)
            self._use_layout(keys.shape[1], list(range(lowest, lowest + count)))
        return self.laid_out(keys)

    def _pairs(self, keys: Operand, bit: int) -> list[Operand]:
        shape = (self._rows * keys.shape[1] >> bit + 1, 1 << bit)
        pairs = f"gl.permute(gl.reshape({keys}, {(shape[0], 2, shape[1])}), (0, 2, 1))"
        return self._printer.unzip(pairs, keys.dtype, shape)

    def _reshaped(self, text: str, like: Operand, width: int) -> Operand:
        shape = self._rows, width
        return self._printer.emit(f"gl.reshape({text}, {shape})", like.dtype, like, shape=shape)

    def _reversing(self, keys: Operand, run: int) -> Operand:
        """Complementing every other run's keys makes the same comparisons sort it downwards."""
        if run == keys.shape[1]:
            return keys
        place = self._printer.size(self._printer.lanes(keys.shape[1], down=False))
        return self._printer.emit(f"{keys} ^ (-({place} // {run} & 1)).to({type_of(keys.dtype)})", keys.dtype, keys)
