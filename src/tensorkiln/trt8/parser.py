"""Version 8's ONNX parser."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from tensorkiln.dtypes import DType
from tensorkiln.trt import parser


class OnnxParser(parser.OnnxParser):
    """Its API has no 64-bit integers, so inputs and outputs have 32-bit ones in their place."""

    _OUTER_TYPES: ClassVar[Mapping[DType, DType]] = {
        **parser.OnnxParser._OUTER_TYPES,
        **dict.fromkeys((DType.INT64, DType.UINT32, DType.UINT64), DType.INT32),
    }
