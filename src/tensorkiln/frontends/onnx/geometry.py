"""ONNX's kernel, stride, dilation and padding attributes, which convolutions and pools share."""

from __future__ import annotations

import enum
from collections.abc import Sequence

from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.registry import choice
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops.windows import Slide

Integers = Sequence[int]
Floats = Sequence[float]


class AutoPad(enum.Enum):
    NOTSET = "NOTSET"
    VALID = "VALID"
    SAME_UPPER = "SAME_UPPER"
    SAME_LOWER = "SAME_LOWER"


def listed(name: str, given: Integers, count: int, default: int) -> Integers:
    if given and len(given) != count:
        raise ModelError(f"{name} has {len(given)} entries, but this input needs {count}")
    return given or [default] * count


def explicit_slides(data: Value, taps: Integers, strides: Integers, dilations: Integers, pads: Integers) -> list[Slide]:
    count = data.rank - 2
    if count < 1 or len(taps) != count:
        raise ModelError(f"a window of {list(taps)} does not fit an input of {data.rank} dimensions")
    pads = listed("pads", pads, 2 * count, 0)
    columns = (taps, listed("strides", strides, count, 1), listed("dilations", dilations, count, 1))
    return [Slide(*row) for row in zip(*columns, pads[:count], pads[count:], strict=True)]


def auto_padded(data: Value, slides: list[Slide], auto_pad: str) -> list[Slide]:
    mode = choice(AutoPad, "auto_pad", auto_pad or "NOTSET")
    if mode is AutoPad.NOTSET:
        return slides
    if mode is AutoPad.VALID:
        return [slide.padded_by(0, extra_after=True) for slide in slides]
    pairs = zip(slides, data.shape[2:], strict=True)
    return [slide.same(extent, extra_after=mode is AutoPad.SAME_UPPER) for slide, extent in pairs]


def rounded(data: Value, slides: list[Slide], ceil_mode: int) -> list[Slide]:
    pairs = zip(slides, data.shape[2:], strict=True)
    return [slide.rounded_up(extent) if ceil_mode else slide for slide, extent in pairs]
