"""The `torch.compile` back end: for each call, an engine that has its weights and takes its shapes, or else torch."""

from __future__ import annotations

import collections
import functools
import logging
import re
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import tensorkiln as tk
from tensorkiln.frontends.torch.assumptions import Assumptions
from tensorkiln.frontends.torch.tf32 import Switches
from tensorkiln.pytorch.engines import EngineFactory, Ranges
from tensorkiln.pytorch.graphs import Graph
from tensorkiln.pytorch.running import Contexts, OverlapError, Run
from tensorkiln.pytorch.weights import Watch, exposed, locations

log = logging.getLogger(__name__)

_MOST_CHANGES = 2
_MOST_INSTANCES = 128
_MOST_RUNS = 256

# torch's tracing has global state, and dynamo's own lock does not cover calls to what it has compiled.
_building = threading.RLock()


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    if mode is not None:
        raise tk.BuildError(
            f"tensorkiln has no mode {mode!r}. Leave it out, or give options={{'optimization_level': 5}}."
        )
    store = EngineFactory(options or {})
    try:
        return _Compiled(module, Graph(module), store)
    except tk.ModelError as error:
        _warn(module, "runs in torch", str(error))
        return module.forward


@dataclass(frozen=True)
class _Built:
    contexts: Contexts
    ranges: Ranges
    assumptions: Assumptions
    switches: Switches | None

    def takes(self, shapes: Sequence[Sequence[int]]) -> bool:
        return all(
            least <= size <= most
            for shape, own in zip(shapes, self.ranges.values(), strict=True)
            for size, least, _, most in zip(shape, *own, strict=True)
        ) and self.assumptions.hold_for(shapes)


class _Instance:
    """The engines for one set of weights. torch gives modules of the same class the same graph."""

    def __init__(self) -> None:
        self.is_freed = False
        self.engines: list[_Built] = []
        self.runs: dict[object, Run | None] = {}
        free = weakref.WeakMethod(self._free)
        self.watch = Watch(lambda: method() if (method := free()) else None)

    def forget(self) -> None:
        self.engines, self.runs = [], {}

    def _free(self) -> None:
        self.is_freed = True
        self.forget()


class _Compiled:
    def __init__(self, module: torch.fx.GraphModule, graph: Graph, store: EngineFactory) -> None:
        self._module, self._graph, self._store = module, graph, store
        self._changes: collections.Counter[int] = collections.Counter()
        self._unfrozen: set[int] = set()
        self._is_refused = False
        self._is_worth_building = not graph.will_be_replaced
        self._divide()

    def _divide(self) -> None:
        """Between the weights that engines hold, and their inputs."""
        weights = [at for at in self._graph.weights if at not in self._unfrozen]
        instances: dict[tuple[int, ...], _Instance] = {}
        self._division = weights, [at for at in self._graph.tensors if at not in weights], instances

    def __call__(self, *args: Any) -> Any:
        if not self._is_worth_building:
            self._is_worth_building = True  # If it is ever called again.
            return self._module.forward(*args)
        places, inputs, instances = self._division
        weights = [args[at] for at in places]
        instance = instances.get(locations(weights))
        run = None
        if instance is not None and not instance.is_freed and instance.watch.is_current(weights):
            run = instance.runs.get(self._signature(args, inputs))
        if run is None and not (self._is_refused and not instances):
            with _building:
                run = self._prepare(args)
        if run is not None:
            try:
                return run(args)
            except OverlapError:
                _warn(self._module, "runs in torch", "It changes an argument that shares memory with another.")
            except tk.InputError:
                # On the CPU it is this call's error, so torch raises what the caller expects in its place.
                if self._graph.device.type != "cpu" or self._graph.changed:
                    raise
        return self._module.forward(*args)

    def _signature(self, args: Sequence[Any], inputs: Sequence[int]) -> object:
        layouts = ((args[at].shape, args[at].stride()) for at in inputs)
        return (*layouts, *(args[at] for at in self._graph.sizes), self._store.switches(self._graph.device))

    def _prepare(self, args: Sequence[Any]) -> Run | None:
        instance = self._instance(args)
        _, inputs, instances = self._division
        signature = self._signature(args, inputs)
        if signature not in instance.runs:
            if len(instance.runs) >= _MOST_RUNS:
                del instance.runs[next(iter(instance.runs))]
            try:
                contexts = self._engine(instance, args, inputs)
                instance.runs[signature] = None if contexts is None else Run(self._graph, contexts, inputs, args)
            except tk.Error as error:
                _warn(self._module, "runs in torch", str(error))
                instance.runs[signature] = None
                self._is_refused |= not isinstance(error, tk.ShapeError)
                if self._is_refused and not any(any(own.runs.values()) for own in instances.values()):
                    instances.clear()
        return instance.runs.get(signature)

    def _instance(self, args: Sequence[Any]) -> _Instance:
        """That of these weights, with no engine for what they held before."""
        places, _, instances = self._division
        weights = [args[at] for at in places]
        key = locations(weights)
        earlier = instances.get(key) or next(
            (
                own
                for addresses, own in reversed(instances.items())
                if own.is_freed or len(instances) >= _MOST_INSTANCES or not set(key).isdisjoint(addresses)
            ),
            None,
        )
        before = earlier and earlier.watch.digests
        for addresses in [addresses for addresses, own in instances.items() if own.is_freed]:
            del instances[addresses]
        instance = instances.setdefault(key, _Instance())
        if instance.watch.is_current(weights):
            return instance
        # Other threads must not find the old engines once the watch is current again.
        engines, runs = instance.engines, instance.runs
        instance.forget()
        if unseen := exposed(weights):
            place, reason = next(iter(unseen.items()))
            some = f"Weights such as {self._graph.names[places[place]]!r}"
            if self._graph.device.type != "cpu":
                return self._unfreeze([places[place] for place in unseen], f"{some} are inputs, as {reason}.", args)
            _warn(self._module, "is slower", f"{some} are read for changes at each call, as {reason}.")
        instance.watch.update(weights, unseen)
        changed = [at for at, old, new in zip(places, before or (), instance.watch.digests, strict=False) if old != new]
        if not changed:
            instance.engines, instance.runs = engines, runs
        self._changes.update(changed)
        # Or every call might be a build.
        if restless := [at for at in changed if self._changes[at] > _MOST_CHANGES]:
            cause = f"Weights such as {self._graph.names[restless[0]]!r} keep changing, and are now inputs."
            return self._unfreeze(restless, cause, args)
        return instance

    def _unfreeze(self, places: Sequence[int], cause: str, args: Sequence[Any]) -> _Instance:
        _warn(self._module, "may be slower", cause)
        self._unfrozen.update(places)
        self._divide()
        return self._instance(args)

    def _engine(self, instance: _Instance, args: Sequence[Any], inputs: Sequence[int]) -> Contexts | None:
        graph, switches = self._graph, self._store.switches(self._graph.device)
        for built in instance.engines:
            if built.switches == switches and built.takes([args[at].shape for at in inputs]):
                return built.contexts
        if self._is_refused:
            return None
        profiles = [graph.profile(at, args) for at in inputs]
        names = [graph.names[at] for at in inputs]
        names = [name if names.count(name) == 1 else f"{name}:{at}" for name, at in zip(names, inputs, strict=True)]
        outputs = [f"result:{at}" for at in graph.computed] + [f"changed:{at}" for at in graph.changed]
        shapes = dict(zip(names, profiles, strict=True))
        program = graph.trace(args, inputs)
        engine, assumptions = self._store.engine(program, instance.watch.digests, shapes, outputs, graph.device)
        contexts = Contexts(engine)
        instance.engines.append(_Built(contexts, shapes, assumptions, switches))
        return contexts


def _warn(module: torch.fx.GraphModule, outcome: str, reason: str) -> None:
    traces = (node.meta.get("stack_trace") or "" for node in module.graph.nodes if node.op.startswith("call"))
    frame = re.search(r'File "(.+)", line (\d+)', "".join(traces))
    _warn_once(f"tensorkiln: the graph{f' at {frame[1]}:{frame[2]}' if frame else ''} {outcome}. {reason}")


@functools.cache
def _warn_once(message: str) -> None:
    """torch compiles the same code again for new shapes."""
    log.warning("%s", message)
