"""Tiles that are asked for some steps before they are used: by cp.async into shared memory, or else into registers.

A load into registers holds a line of L1 until it returns. Under PDL little L1 is left, which bounds their bandwidth.
"""

from __future__ import annotations

import collections
from collections.abc import Callable

from tensorkiln.backends.cuda.arch import VECTOR_BYTES
from tensorkiln.backends.cuda.printers.gluon_printer import Blocked, GluonPrinter
from tensorkiln.backends.printer import Operand
from tensorkiln.dtypes import DType
from tensorkiln.ir.scalars import Load
from tensorkiln.ir.sizes import Size


class TileQueue:
    """`address` gives a step's load, from its lanes down and across. With no `stages` the tiles wait in registers."""

    def __init__(
        self,
        printer: GluonPrinter,
        dtype: DType,
        shape: tuple[int, int],
        layout: Blocked,
        stages: int,
        address: Callable[[int, Size, Size], Load],
    ) -> None:
        self._printer, self._dtype, self._shape, self._layout = printer, dtype, shape, layout
        self._stages, self._address, self._name = stages, address, printer.fresh_name("queue")
        self._held = collections.deque[Operand]()
        if stages:
            # Eight threads read together, from two rows. Swapping runs in odd rows keeps those in different banks.
            vector = VECTOR_BYTES // dtype.itemsize
            run = vector * (layout.lanes[1] if layout.vector[1] == vector else 1)
            printer.allocate(self._name, dtype, (stages, *shape), f"gl.SwizzledSharedLayout({run}, 1, 2, [1, 0])")

    def put(self, step: int) -> None:
        printer, (rows, width), (down, across) = self._printer, self._shape, self._layout.warps
        whole_lines = Blocked.coalesced(rows, width, VECTOR_BYTES // self._dtype.itemsize, down * across)
        printer.use_layout(whole_lines if self._stages else self._layout)
        load = self._address(step, printer.lanes(rows, down=True), printer.lanes(width, down=False))
        if self._stages:
            printer.cp_async(load, printer.at(self._name, step % self._stages), self._shape)
        else:
            self._held.append(printer.spread(printer.load(load), self._shape))

    def get(self, step: int) -> Operand:
        """Its copy must have been waited for."""
        if not self._stages:
            return self._held.popleft()
        self._printer.use_layout(self._layout)
        return self._printer.load_shared(self._printer.at(self._name, step % self._stages), self._dtype, self._shape)
