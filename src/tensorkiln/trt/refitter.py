"""TensorRT's refitter. What `Engine.refit` can't do, it does by building again with the same tactics and no timing."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from tensorkiln.constants.refitting import RebuildNeededError
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import EngineError, InputError
from tensorkiln.plan.archive import STRIPPED
from tensorkiln.quantisation.calibration import ranges
from tensorkiln.runtime.tensors import view_of
from tensorkiln.text import first_few
from tensorkiln.trt.blueprint import Blueprint
from tensorkiln.trt.building import refit_data
from tensorkiln.trt.building.calibrators import KeptCache
from tensorkiln.trt.building.recipe import network_of
from tensorkiln.trt.building.timing import BuildCache
from tensorkiln.trt.enums import TensorLocation, WeightsRole
from tensorkiln.trt.error_policy import Logged, Scoped, Unused, expect, reported
from tensorkiln.trt.logger import ILogger, listening
from tensorkiln.trt.running.engine import ICudaEngine
from tensorkiln.trt.values import Weights, flat_weights
from tensorkiln.tuning.policies.refit import RefitPolicy
from tensorkiln.tuning.progress import Progress


class Refitter(Logged, Scoped):
    max_threads = Unused(1)
    weights_validation = Unused(True)

    def __init__(self, engine: ICudaEngine, logger: ILogger) -> None:
        super().__init__(logger)
        self._engine = expect(engine, ICudaEngine, "The engine")
        try:
            if not engine.refittable:
                raise EngineError("The engine is not refittable. Build it with BuilderFlag.REFIT.")
            self._blueprint, self._recipe, self._ranges = refit_data.unpack(engine._bundle.extras)
        except EngineError as error:
            self._complain("__init__", error)
            raise TypeError(str(error)) from None
        self._given: dict[str, Array] = {}
        self._on_device: set[str] = set()
        """Those of the given arrays that only stand for device memory, which is read at each refit."""

    @property
    def logger(self) -> ILogger:
        return self._own_logger

    def get_all(self) -> tuple[list[str], list[WeightsRole]]:
        return [layer for layer, _ in self._blueprint.roles], [role for _, role in self._blueprint.roles]

    def get_all_weights(self) -> list[str]:
        return list(self._blueprint.named_weights)

    def get_missing(self) -> tuple[list[str], list[WeightsRole]]:
        """Only a stripped engine lacks any."""
        missing = self._missing()
        keys = [key for key, name in self._blueprint.roles.items() if name in missing]
        return [layer for layer, _ in keys], [role for _, role in keys]

    def get_missing_weights(self) -> list[str]:
        missing = self._missing()
        return [name for name, own in self._blueprint.named_weights.items() if missing.intersection(own)]

    def _missing(self) -> set[str]:
        return set(self._blueprint.missing).difference(self._given) if self._engine._is_stripped else set()

    @reported(False)
    def set_weights(self, layer_name: str, role: WeightsRole, weights: Weights | Array) -> bool:
        if (layer_name, role) not in self._blueprint.roles:
            raise InputError(
                f"Layer {layer_name!r} has no weights in the role {role}. get_all() lists those there are."
            )
        return self._set([self._blueprint.roles[layer_name, role]], f"{role} of {layer_name!r}", flat_weights(weights))

    @reported(False)
    def set_named_weights(
        self, name: str, weights: Weights | Array, location: TensorLocation = TensorLocation.HOST
    ) -> bool:
        self._set(self._named(name), repr(name), flat_weights(weights))
        self._on_device.update(self._named(name) if location is TensorLocation.DEVICE else ())
        return True

    @reported(None)
    def get_weights_location(self, weights_name: str) -> TensorLocation:
        return TensorLocation.DEVICE if self._named(weights_name)[0] in self._on_device else TensorLocation.HOST

    def get_tensors_with_dynamic_range(self) -> list[str]:
        return list(self._limits())

    @reported(None)
    def get_dynamic_range(self, tensor_name: str) -> tuple[float, float]:
        if tensor_name not in (limits := self._limits()):
            raise InputError(f"The tensor {tensor_name!r} has no range. get_tensors_with_dynamic_range() lists those.")
        return -limits[tensor_name], limits[tensor_name]

    def set_dynamic_range(self, tensor_name: str, range: Sequence[float]) -> bool:
        if self.get_dynamic_range(tensor_name) is None:
            return False
        magnitudes = {**self._recipe.config.magnitudes, tensor_name: float(max(map(abs, range)))}
        self._recipe = self._recipe.changed(magnitudes=magnitudes)
        return True

    def _limits(self) -> dict[str, float]:
        calibrated = ranges.decode(self._ranges).ranges if self._ranges else {}
        return {name: own.limit for name, own in calibrated.items()} | dict(self._recipe.config.magnitudes)

    def _contents(self, name: str) -> Array:
        if name not in self._on_device:
            return self._given[name]
        array, device = np.empty_like(self._given[name]), self._engine._loaded.device
        with device.active():
            device.read(view_of(array, "", None), self._given[name].ctypes.data, 0)
        return array

    @reported(None)
    def get_named_weights(self, weights_name: str) -> Weights:
        return Weights(self._given.get(self._named(weights_name)[0], np.empty(0, np.float32)))

    @reported(None)
    def get_weights_prototype(self, weights_name: str) -> Weights:
        return Weights(self._blueprint.weights[self._named(weights_name)[0]])

    @reported(False)
    def unset_named_weights(self, weights_name: str) -> bool:
        return any([self._given.pop(name, None) is not None for name in self._named(weights_name)])  # noqa: C419

    def _named(self, name: str) -> Sequence[str]:
        if name not in self._blueprint.named_weights:
            raise InputError(f"The engine has no weights named {name!r}. get_all_weights() lists those it has.")
        return self._blueprint.named_weights[name]

    def _set(self, names: Iterable[str], subject: str, array: Array) -> bool:
        for name in names:
            old = self._blueprint.weights[name]
            if (array.size, array.dtype) != (old.size, old.dtype):
                raise InputError(
                    f"The weights {subject} are {old.size:,} of {DType.of(old.dtype)}, but {array.size:,} of "
                    f"{DType.of(array.dtype)} are given. A refit keeps their count and type."
                )
            self._given[name] = array.reshape(old.shape)
            self._on_device.discard(name)
        return True

    @reported(False)
    def refit_cuda_engine(self) -> bool:
        if missing := self._missing():
            raise InputError(f"The engine is stripped, and still lacks the weights {first_few(sorted(missing))}.")
        blueprint, recipe, _ = refit_data.unpack(self._engine._bundle.extras)
        given = {name: self._contents(name) for name in self._given}
        if recipe.config.magnitudes == self._recipe.config.magnitudes and not self._engine._is_stripped:
            with contextlib.suppress(RebuildNeededError):
                self._engine._engine._refit(given, blueprint.weights, refit_data.pack_weights(blueprint, given))
                return True
        self._rebuild(dataclasses.replace(blueprint, weights={**blueprint.weights, **given}))
        return True

    def _rebuild(self, blueprint: Blueprint) -> None:
        """For new ranges, for values that kernels were generated for, and for an engine of an earlier release."""
        old = self._engine._bundle
        recipe = self._recipe.changed(device=old.plan.device)
        with listening(self._logger):
            network = network_of(blueprint)
            cache = KeptCache(self._ranges, network) if self._ranges else None
            new = recipe.build(network, cache, BuildCache(None, ()), Progress(shown=False), RefitPolicy(old.plan))
        extras = {**old.extras, **new.extras, **refit_data.pack(blueprint, self._recipe, cache)}
        extras.pop(STRIPPED, None)
        self._engine._replace(
            dataclasses.replace(new, plan=dataclasses.replace(old.plan, programs=new.plan.programs), extras=extras)
        )

    def refit_cuda_engine_async(self, stream_handle: int) -> bool:
        """It waits for the stream, and then for the refit."""
        device = self._engine._loaded.device
        with device.active():
            device.synchronize(stream_handle)
        return self.refit_cuda_engine()
