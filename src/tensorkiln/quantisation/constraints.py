"""Checking that layers run in the precisions that were set for them."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence

from tensorkiln.config import BuildConfig
from tensorkiln.dtypes import DType
from tensorkiln.errors import BuildError
from tensorkiln.interfaces import option
from tensorkiln.ir.kernels import LoopKernel
from tensorkiln.ir.primitives import Arithmetic
from tensorkiln.ir.steps import Call
from tensorkiln.linker.descriptions import precision_of

log = logging.getLogger(__name__)


def label(dtype: DType) -> str:
    return repr(Arithmetic(dtype)).upper()


def listed(layers: Iterable[str], most: int | None = None) -> str:
    names = list(map(repr, dict.fromkeys(layers)))
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if most and len(names) > most else "")


def check_constraints(
    calls: Sequence[Call], asked: Mapping[str, DType], notes: Sequence[str], config: BuildConfig
) -> None:
    """A layer has a precision if one of its kernels has. FP32 always holds. Unless all obey, only GEMMs count."""
    binds_all = config.obeys and not config.constrains_gemms_only
    kernels: dict[str, list[Call]] = {}
    for call in calls:
        for layer in call.layers:
            kernels.setdefault(layer, []).append(call)
    unmet = [
        layer
        for layer, own in kernels.items()
        if asked.get(layer, DType.FLOAT32) is not DType.FLOAT32
        and label(asked[layer]).lower() not in {precision_of(call.kernel) for call in own}
        and (binds_all or not all(isinstance(call.kernel, LoopKernel) for call in own))
    ]
    if not unmet:
        return
    first = unmet[0]
    why = next((note for note in notes if repr(first) in note), "It has no kernel in that precision on this device.")
    others = f", and {len(unmet) - 1} more layers can't have theirs" * (len(unmet) > 1)
    complaint = f"Layer {first!r} can't run in {label(asked[first])}{others}. {why}"
    if config.obeys:
        prefer = option("precision_constraints", "prefer")
        raise BuildError(f"{complaint} Give it another precision, or build with {prefer}.")
    log.warning("%s", complaint)
