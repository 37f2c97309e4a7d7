"""TensorRT's API as the C++ headers have it: version 10, plus what it removed from versions 7 and 8."""

from __future__ import annotations

from typing import Any, ClassVar

from tensorkiln import trt, trt8
from tensorkiln.trt import enums, network
from tensorkiln.trt.enums import Enum
from tensorkiln.trt.error_policy import Unused
from tensorkiln.trt8 import building
from tensorkiln.trt8 import network as old_network


def _merged(name: str) -> Any:
    """Version 10's members, and after them those that only version 8 has."""
    old, new = getattr(trt8, name, None), getattr(trt, name, None)
    if old is None or new in (None, old):
        return old or new
    numbers = {key: member.value for key, member in new.__members__.items()}
    for key, member in old.__members__.items():
        numbers.setdefault(key, numbers.get(member.name, max(numbers.values()) + 1))
    return Enum(name, numbers)  # type: ignore[call-arg]


class _Enumerations(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, enums.Severity if name == "Severity" else _merged(name))


ENUMERATIONS = _Enumerations()
"""By name. `cpp/include/tensorkiln/enums.hpp` has the same numbers."""


class IBuilderConfig(building.IBuilderConfig):
    _FLAGS = ENUMERATIONS["BuilderFlag"]
    _FEATURES = ENUMERATIONS["PreviewFeature"]
    _USUAL_FEATURES = (_FEATURES.PROFILE_SHARING_0806, _FEATURES.FASTER_DYNAMIC_SHAPES_0805)


class INetworkDefinition(old_network.INetworkDefinition):
    """Its flags are version 10's, so whether the batch is implicit is given apart."""

    _OWN: ClassVar[type[network.INetworkDefinition]] = network.INetworkDefinition
    _NUMBERS_OUTPUTS = False
    flags, get_flag = _OWN.flags, _OWN.get_flag
    mark_debug, unmark_debug, is_debug_tensor = _OWN.mark_debug, _OWN.unmark_debug, _OWN.is_debug_tensor
    add_cumulative, add_squeeze, add_unsqueeze = _OWN.add_cumulative, _OWN.add_squeeze, _OWN.add_unsqueeze
    add_attention = _OWN.add_attention
    add_attention_v2 = _OWN.add_attention_v2
    add_rotary_embedding = _OWN.add_rotary_embedding
    add_kv_cache_update = _OWN.add_kv_cache_update
    add_moe = _OWN.add_moe
    add_dist_collective = _OWN.add_dist_collective
    add_dynamic_quantize = _OWN.add_dynamic_quantize
    add_dynamic_quantize_v2 = _OWN.add_dynamic_quantize_v2
    add_normalization_v2 = _OWN.add_normalization_v2
    add_plugin_v3, add_wide_shape = _OWN.add_plugin_v3, _OWN.add_shape

    def __init__(self, builder: Builder, flags: int, *, has_implicit_batch: bool) -> None:
        self._has_implicit_batch = has_implicit_batch
        super().__init__(builder.logger, flags, builder)

    def _modes(self) -> tuple[bool, bool]:
        return self._has_implicit_batch, self._OWN._modes(self)[1]


class Builder(building.Builder):
    _CONFIG = IBuilderConfig
    error_recorder: Any = Unused[Any](None, "errors go to the logger")
