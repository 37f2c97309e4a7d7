"""The attributes of layers, as descriptors over the state behind a handle."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any, Generic, Self, TypeVar, overload

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError
from tensorkiln.trt.enums import Enum, WeightsRole
from tensorkiln.trt.error_policy import expect
from tensorkiln.trt.network.handles import ILayer, ITensor, handle_of, tensor_in
from tensorkiln.trt.network.state import LayerState, WeightsSlot, key_of
from tensorkiln.trt.values import Dims, Permutation, Weights, flat_weights

T = TypeVar("T")
Member = TypeVar("Member", bound=Enum)


class Attribute(Generic[T]):
    """Changing one makes the layer stale. Subclasses say where it is kept."""

    name = ""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = self.name or name

    @overload
    def __get__(self, handle: None, owner: type) -> Self: ...

    @overload
    def __get__(self, handle: ILayer, owner: type) -> T: ...

    def __get__(self, handle: ILayer | None, owner: type) -> T | Self:
        return self if handle is None else self.read(handle._layer)

    def __set__(self, handle: ILayer, given: Any) -> None:
        layer, stored = handle._layer, self.checked(given)
        if layer.node is not None:
            handle._complain(self.name, f"{layer.name!r} comes from a parsed model. Change the model instead.")
        elif layer.kind.op_type != getattr(handle._kind, "op_type", None):
            raise TypeError(f"Layer {layer.name!r} is of type {layer.kind.type}, so it has no {self.name!r} to set.")
        else:
            self.write(layer, stored)
            layer.graph.changed([layer])

    def checked(self, given: Any) -> Any:
        """As it is stored. Raises TypeError or ValueError."""
        raise NotImplementedError

    def read(self, layer: LayerState) -> T:
        raise NotImplementedError

    def write(self, layer: LayerState, stored: Any) -> None:
        raise NotImplementedError


class Setting(Attribute[T]):
    """An attribute of the layer's node.

    One with no `default` is left to the lowering until it is set, and `shown` says what that comes to.
    """

    def __init__(
        self,
        check: Callable[[Any], Any],
        show: Callable[[Any], T],
        default: Any = None,
        *,
        shown: Callable[[LayerState], Any] = lambda _: (),
        name: str = "",
        also: Iterable[str] = (),
        clears: str = "",
    ) -> None:
        self._check, self._show, self._shown = check, show, shown
        self.name, self.default = name, default
        self._also, self._clears = tuple(also), clears

    def checked(self, given: Any) -> Any:
        return self._check(given)

    def read(self, layer: LayerState) -> T:
        stored = layer.settings.get(self.name, self.default)
        return layer.graph.own(self._show(self._shown(layer) if stored is None else stored))

    def write(self, layer: LayerState, stored: Any) -> None:
        layer.settings.pop(self._clears, None)
        layer.settings.update(dict.fromkeys((self.name, *self._also), stored))


class Fixed(Attribute[Any]):
    """A setting that is given when the layer is added, and can then only be read."""

    def __init__(self, default: Any = None, name: str = "") -> None:
        self._default, self.name = default, name

    def checked(self, given: Any) -> Any:
        raise AttributeError(f"The attribute {self.name!r} can't be set.")

    def read(self, layer: LayerState) -> Any:
        return layer.settings.get(self.name, self._default)


class Held(Attribute[Array]):
    """Weights, which are the node's input at `place`. They are read back flat."""

    def __init__(self, place: int, role: WeightsRole | None) -> None:
        self._place, self._role = place, role

    def checked(self, given: Weights | Array | None) -> Array:
        return flat_weights(given)

    def read(self, layer: LayerState) -> Array:
        if self._place in layer.weights:
            return layer.weights[self._place].array
        tensor = layer.input(self._place)
        parsed = layer.settings.get(self.name, tensor and tensor.weights)
        return np.empty(0, np.float32) if parsed is None else np.reshape(parsed, -1)

    def write(self, layer: LayerState, stored: Array) -> None:
        layer.weights[self._place] = WeightsSlot(stored, self._role)
        layer.graph.weights_names.setdefault(key_of(stored), None)


class OptionalInput(Attribute[ITensor | None]):
    def __init__(self, place: int) -> None:
        self._place = place

    def checked(self, given: Any) -> ITensor | None:
        return None if given is None else expect(given, ITensor, f"The attribute {self.name!r}")

    def read(self, layer: LayerState) -> ITensor | None:
        tensor = layer.input(self._place)
        return handle_of(tensor) if tensor else None

    def write(self, layer: LayerState, stored: ITensor | None) -> None:
        try:
            layer.connect(self._place, None if stored is None else tensor_in(layer.graph, stored))
        except ModelError as error:
            layer.graph.complain(self.name, error)


class _Number(Setting[float]):
    def __set__(self, handle: ILayer, given: Any) -> None:
        if isinstance(given, list | tuple):
            handle._layer.graph.warn(f"Setting {self.name} to {given} has no effect, as in TensorRT. Give a number.")
        else:
            super().__set__(handle, given)


def defaults_of(handle_class: type[ILayer]) -> dict[str, Any]:
    found = (item for owner in handle_class.__mro__[::-1] for item in vars(owner).values())
    return {item.name: item.default for item in found if isinstance(item, Setting) and item.default is not None}


def _real(given: Any) -> float:
    if isinstance(given, str | bytes):
        raise TypeError(f"A number is needed, not {given!r}.")
    with np.errstate(over="ignore"):
        return float(np.float32(float(given)))


def integer(default: int | None = 0, **options: Any) -> Setting[int]:
    return Setting(operator.index, int, default, **options)


def real(default: float | None = 0.0, **options: Any) -> Setting[float]:
    return Setting(_real, float, default, **options)


def number(default: float) -> Setting[float]:
    """A whole one stays exact."""
    return _Number(lambda given: int(given) if hasattr(given, "__index__") else _real(given), lambda x: x, default)


def reals(**options: Any) -> Setting[list[float]]:
    return Setting(lambda given: tuple(map(_real, given)), list, **options)


def switch(default: bool = False, **options: Any) -> Setting[bool]:
    return Setting(bool, bool, default, **options)


def text() -> Setting[str]:
    return Setting(lambda given: expect(given, str, "The attribute"), str, "")


def dims(**options: Any) -> Setting[Dims]:
    return Setting(lambda given: tuple(Dims(given)), Dims, **options)


def permutation() -> Setting[Permutation]:
    return Setting(lambda given: tuple(Dims(given)), Permutation, shown=lambda _: range(Dims.MAX_DIMS))


def choice(default: Member, *, is_optional: bool = False, **options: Any) -> Setting[Member]:
    """A member of the default's enumeration, or of its namesake in another version of the API."""
    wanted = type(default).__name__

    def check(given: Any) -> Any:
        if not isinstance(given, Enum) or type(given).__name__ != wanted:
            raise TypeError(f"A member of {wanted} is needed, not {given!r}.")
        return given

    options.setdefault("shown", lambda _: default)
    return Setting(check, lambda member: member, None if is_optional else default, **options)
