"""The contrib operators' NHWC forms."""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import views


def in_layout(channels_last: int, function: Callable[[Value], Value], data: Value) -> Value:
    """Apply a function of [batch, channels, *space] to data, and a result, whose channels may come last."""
    return views.move_axis(function(views.move_axis(data, -1, 1)), 1, -1) if channels_last else function(data)
