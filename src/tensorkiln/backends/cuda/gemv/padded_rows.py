"""GEMVs over rows that are padded to whole tiles, so that they can share a GEMM's weights at any depth."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.backends.base import Implementation, Packing, Tactic
from tensorkiln.backends.cuda.gemv.streaming import StreamingGemv
from tensorkiln.backends.cuda.tile import operands
from tensorkiln.ir import sizes
from tensorkiln.ir.renaming import renamed
from tensorkiln.ir.scalars import Load

_BLOCK_KS = (16, 32, 64, 128, 256)
_USUAL_BLOCK_K = 64


def tactics(gemvs: Sequence[StreamingGemv]) -> list[PaddedRows]:
    """None where the usual tiles need no padding."""
    depth = sizes.high(gemvs[0].kernel.k.extent) if gemvs and gemvs[0].packings else 0
    pitches = sorted({sizes.round_up(depth, own) for own in _BLOCK_KS} - {depth}) if depth % _USUAL_BLOCK_K else []
    return [PaddedRows(gemv, pitch) for pitch in pitches for gemv in gemvs]


@dataclass(frozen=True)
class PaddedRows(Tactic):
    family = "products"
    gemv: StreamingGemv
    pitch: int

    @property
    def settings(self) -> str:
        return f"{self.gemv.settings}-pitch{self.pitch}"

    @property
    def packings(self) -> dict[int, Packing]:
        return dict.fromkeys(self.gemv.packings, operands.padded_weights(self.gemv.kernel, 1, self.pitch))

    def estimate_us(self) -> float:
        return self.gemv.estimate_us()

    def implement(self) -> Implementation:
        kernel, packings = self.gemv.kernel, self.packings

        def padded(part: object) -> object:
            if isinstance(part, Load) and part.buffer in packings:
                return dataclasses.replace(part, offset=part.offset + kernel.n * (self.pitch - kernel.k.extent))
            return part

        gemv = dataclasses.replace(self.gemv, kernel=renamed(kernel, {}, padded))
        return dataclasses.replace(gemv.implement(), packings=packings)
