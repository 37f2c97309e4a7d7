"""Merge sort and top-k: a launch sorts tiles by a bitonic network, and each later one merges pairs of runs.

A merging CTA finds its share of both runs on their merge path. Runs keep only the keys that can reach the result.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from tensorkiln.backends.base import Implementation, Invocation, Tactic
from tensorkiln.backends.cuda.arch import CYCLES_PER_US, VECTOR_BYTES, WARP_THREADS, Arch
from tensorkiln.backends.cuda.printers.gluon_printer import GluonPrinter
from tensorkiln.backends.cuda.rows.bitonic import Network, log2
from tensorkiln.backends.cuda.tile import scheduler
from tensorkiln.backends.printer import Operand
from tensorkiln.dtypes import DType
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.kernels import Slot, SortKernel
from tensorkiln.ir.scalars import Load, Scalar, Store
from tensorkiln.ir.sizes import Size
from tensorkiln.ir.spans import length_of, spanning

_TILES = ((128, 1), (512, 1), (512, 4), (1024, 4), (1024, 8), (2048, 4), (2048, 8), (4096, 8), (4096, 16), (8192, 16))
"""Keys and warps."""
_MERGED_TILES = ((512, 1), (512, 4), (1024, 2))
_LAUNCH_CYCLES, _PROBE_CYCLES, _EXCHANGE_CYCLES = 3500, 450, 120


def tactics(kernel: SortKernel, arch: Arch) -> Iterator[Tactic]:
    longest = max(sizes.next_power_of_two(sizes.high(kernel.along.extent)), 2)
    for keys, warps in _TILES:
        width = min(keys, longest)
        rows = min(keys // width, sizes.next_power_of_two(sizes.high(length_of(kernel.axes))))
        if keys * kernel.term.dtype.itemsize <= arch.shared_bytes and (rows * width == keys or keys == _TILES[0][0]):
            for merged in _MERGED_TILES[:1] if width == longest else _MERGED_TILES:
                if width == longest or merged[0] <= width:
                    yield MergeSort(kernel, arch, rows, width, warps, *merged)


@dataclass(frozen=True)
class _Runs:
    """What a launch leaves in each row: sorted runs of `run` keys, which make `length` together."""

    run: int
    length: Size


@dataclass(frozen=True)
class MergeSort(Tactic):
    family = "loops"
    kernel: SortKernel
    arch: Arch
    rows: int
    width: int
    warps: int
    merged_width: int
    """How many keys a merging CTA gives."""
    merging_warps: int

    @property
    def settings(self) -> str:
        merging = f"-merge{self.merged_width}-w{self.merging_warps}" * (len(self._levels) > 1)
        return f"sort-{self.rows}x{self.width}-w{self.warps}{merging}"

    @property
    def group(self) -> str:
        return f"sort-{self.width}-{self.warps}"

    @property
    def _levels(self) -> list[_Runs]:
        """One for each launch."""
        kept = max(sizes.next_power_of_two(sizes.high(self.kernel.place.extent)), 2)
        levels, span, length = list[_Runs](), self.width, self.kernel.along.extent
        while True:
            runs, run = sizes.ceil_divide(length, span), min(span, kept)
            length = length if run == span else runs * run
            if sizes.high(runs) <= 1:
                return [*levels, _Runs(run, self.kernel.place.extent)]
            levels.append(_Runs(run, length))
            span = 2 * run

    def estimate_us(self) -> float:
        kernel, arch, (first, *later) = self.kernel, self.arch, self._levels
        rows, words = max(sizes.typical(length_of(kernel.axes)), 1), kernel.term.dtype.bits // 32

        def launch(ctas: int, keys: int, warps: int, stages: float, probes: int) -> float:
            per_thread = max(keys // (WARP_THREADS * warps), 2)
            exchanges = stages / log2(per_thread)
            issued = per_thread * (2 * (2 * words - 1) * stages + 4 * words * exchanges + 30) + 60 * probes
            busy = sizes.ceil_divide(ctas, arch.sms) * warps * issued / 4
            return _LAUNCH_CYCLES + probes * _PROBE_CYCLES + max(busy, issued + exchanges * _EXCHANGE_CYCLES)

        bits = log2(first.run)
        ctas = sizes.ceil_divide(rows, self.rows) * sizes.ceil_divide(kernel.typical_extents[-2], self.width)
        stages = bits * (bits + 1) / 2 + (bits + 1) * (first.run < self.width)
        cycles = launch(ctas, self.rows * self.width, self.warps, stages, 0)
        for runs in later:
            width = min(self.merged_width, runs.run)
            ctas = rows * sizes.ceil_divide(sizes.typical(runs.length), width)
            cycles += launch(ctas, width, self.merging_warps, log2(width), len(_strides(runs.run // 2)))
        return cycles / CYCLES_PER_US

    def implement(self) -> Implementation:
        kernel, levels = self.kernel, self._levels
        # Launches write to two buffers in turn. Each stores whole tiles, so rows have room for whole runs.
        longest = max((own.run for own in levels[:-1]), default=1)
        pitch = sizes.ceil_divide(levels[0].length, longest) * longest
        workspace = (Slot(kernel.term.dtype, (length_of(kernel.axes), pitch)),) * min(len(levels) - 1, 2)
        kernel = dataclasses.replace(kernel, slots=(*kernel.slots, *workspace))
        launches = [_Launch(kernel, self.arch, len(self.kernel.slots), levels, number) for number in range(len(levels))]
        merges = (launch.merge(self.merged_width, self.merging_warps) for launch in launches[1:])
        return Implementation((launches[0].sort(self.rows, self.width, self.warps), *merges), workspace=workspace)


def _strides(run: int) -> list[int]:
    """Between the probes in each round of a search, in which a warp's lanes probe at once."""
    rounds = max(sizes.ceil_divide(log2(run), log2(WARP_THREADS)), 1)
    return [WARP_THREADS**power for power in reversed(range(rounds))]


class _Launch:
    def __init__(self, kernel: SortKernel, arch: Arch, first_slot: int, levels: list[_Runs], number: int) -> None:
        self._kernel, self._first_slot, self._levels, self._number = kernel, first_slot, levels, number
        self._printer = GluonPrinter(kernel, arch)
        self._dtype, self._rows = kernel.term.dtype, length_of(kernel.axes)
        self._greatest = scalars.literal(self._dtype.highest, self._dtype)

    def sort(self, rows: int, width: int, warps: int) -> Invocation:
        kernel, printer, run = self._kernel, self._printer, self._levels[0].run
        counts = sizes.ceil_divide(self._rows, rows), sizes.ceil_divide(kernel.along.extent, width)
        grid, _, (first, tile) = scheduler.grid(printer, counts)
        network = Network(printer, rows, warps)
        down, across = network.coalesced_lanes(width, vector=4)
        printer.wait_for_inputs()
        position = tile * width + across
        term = spanning(kernel.axes, first * rows + down).scalar(spanning([kernel.along], position).scalar(kernel.term))
        keys = printer.scalar(scalars.choose([kernel.along.extent - 1 - position], term, self._greatest))
        self._store(network, network.least(printer.spread(keys, (rows, width)), run), first * rows, tile * run)
        return printer.finish(grid, warps).invocations[0]

    def merge(self, width: int, warps: int) -> Invocation:
        printer, (source, target) = self._printer, self._levels[self._number - 1 : self._number + 1]
        width = min(width, target.run)
        grid, _, (row, tile) = scheduler.grid(printer, (self._rows, sizes.ceil_divide(target.length, width)))
        pair, diagonal = tile // (target.run // width), tile % (target.run // width) * width
        left, right = 2 * pair * source.run, (2 * pair + 1) * source.run

        def key(position: Size, *conditions: Size) -> Scalar:
            """Runs go on with the greatest key, as far as they are read."""
            inside = scalars.unproved([source.length - 1 - position, *conditions])
            return scalars.choose(inside, self._workspace(self._number - 1, row, position, inside), self._greatest)

        def crossing(diagonal: Size) -> Size:
            """How many of the first `diagonal` merged keys are the left run's."""
            taken: Size = 0
            for stride in _strides(source.run):
                probe = taken + (lane + 1) * stride - 1
                rival, inside = diagonal - 1 - probe, [source.run - 1 - probe, diagonal - 1 - probe]
                keys = key(left + probe, *inside), key(right + rival, source.run - 1 - rival, *inside)
                goes_first = scalars.cast(scalars.apply(Function.LESS_EQUAL, *keys), DType.INT32)
                vote = printer.scalar(scalars.choose(inside, goes_first, scalars.literal(0, DType.INT32)))
                votes = printer.spread(vote, (1, WARP_THREADS))
                total = f"{printer.size32(taken)} + gl.sum({votes}) * {stride}"
                taken = printer.index(total, source.run + 1, "taken")
            return taken

        printer.use_layout(f"gl.BlockedLayout([1, 1], [1, {WARP_THREADS}], [{warps}, 1], [1, 0])")
        lane = printer.lanes(WARP_THREADS, down=False)
        printer.wait_for_inputs()
        start, stop = crossing(diagonal), crossing(diagonal + width)
        network = Network(printer, 1, warps)
        _, across = network.coalesced_lanes(width)
        # The left run's share and then the right run's, backwards, make a bitonic sequence.
        on_right = sizes.clamp(start + across - stop + 1, 0, 1)
        on_left, mirrored = left + start + across, right + diagonal - start + width - 1 - across
        keys = printer.scalar(key(on_left + on_right * (mirrored - on_left)))
        self._store(network, network.merged(keys, width), row, tile * width)
        return printer.finish(grid, warps).invocations[0]

    def _workspace(self, number: int, row: Size, position: Size, conditions: sizes.Shape) -> Load:
        slot = self._first_slot + number % 2
        return Load(self._dtype, slot, sizes.flatten_index((row, position), self._kernel.slots[slot].shape), conditions)

    def _store(self, network: Network, keys: Operand, first_row: Size, start: Size) -> None:
        kernel, printer = self._kernel, self._printer
        down, across = network.coalesced_lanes(keys.shape[1], VECTOR_BYTES // self._dtype.itemsize)
        row, place, result = first_row + down, start + across, printer.held(network.laid_out(keys))
        if self._number == len(self._levels) - 1:
            printer.run(spanning(kernel.axes, row).store(kernel.store_of(result, place)))
        else:
            address = self._workspace(self._number, row, place, ())
            printer.run(Store(address.buffer, address.offset, result))
