"""The replicas, as a Ray Serve deployment that is called through a handle.

A replica holds every engine of its kind of device, so that they share its GPU or cores.

Serve's own proxy stays off. It would hold bodies of any size, queue health checks behind inferences, and listen
wherever the cluster's first application chose.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray import serve
from ray.serve.exceptions import RayServeException

from tensorkiln import DeviceError, Error
from tensorkiln.ray.cluster import confine_replica
from tensorkiln.ray.engine_payload import Shipment
from tensorkiln.ray.runner import Answer
from tensorkiln.ray.signature import Tensors

log = logging.getLogger(__name__)

# One runs while the next is on its way.
_BATCHES_PER_REPLICA = 2


class Replica:
    def __init__(self, shipments: Mapping[str, Shipment]) -> None:
        confine_replica()
        self._threads = {model: ThreadPoolExecutor(1) for model in shipments}
        self._runners = {
            model: shipment.unpack(with_plugins=not place) for place, (model, shipment) in enumerate(shipments.items())
        }
        self._failure: DeviceError | None = None

    async def run(self, model: str, requests: Sequence[Tensors]) -> list[Answer]:
        try:
            return await asyncio.wrap_future(self._threads[model].submit(self._runners[model].run, requests))
        except DeviceError as error:
            self._failure = error
            raise

    async def check_health(self) -> None:
        """A GPU's faults last as long as the process, so Serve is to replace it."""
        if self._failure is not None:
            raise self._failure


class Replicas:
    def __init__(self, name: str, model: str, handle: Any, count: int) -> None:
        self._name, self._model, self._handle = name, model, handle
        self.slots = count * _BATCHES_PER_REPLICA

    async def send(self, requests: Sequence[Tensors]) -> Sequence[Answer]:
        try:
            answers: list[Answer] = await self._handle.run.remote(self._model, requests)
        except (ray.exceptions.RayError, RayServeException) as error:
            log.warning("A replica failed: %s", _cause(error))
            raise Error(f"A replica failed: {_cause(error)}") from None
        return answers

    async def count_running(self) -> int:
        statuses = await asyncio.to_thread(_statuses, self._name)
        return sum(count for each in statuses for state, count in each.replica_states.items() if state == "RUNNING")


@contextlib.contextmanager
def deployed(name: str, shipments: Mapping[str, Shipment]) -> Iterator[dict[str, Replicas]]:
    """By model. Those for GPUs are one application, and those for CPUs one for each number of threads."""
    kinds: dict[int | None, dict[str, Shipment]] = {}
    for model, shipment in shipments.items():
        kinds.setdefault(shipment.placement.threads, {})[model] = shipment
    with contextlib.ExitStack() as stack:
        replicas: dict[str, Replicas] = {}
        for place, own in enumerate(kinds.values()):
            replicas |= stack.enter_context(_application(f"{name}-{place}" if place else name, own))
        yield replicas


@contextlib.contextmanager
def _application(name: str, shipments: Mapping[str, Shipment]) -> Iterator[dict[str, Replicas]]:
    """The cluster's other applications are left alone."""
    placement = next(iter(shipments.values())).placement
    log.info("Starting %s%s", placement, f", for each of {', '.join(shipments)}" * (len(shipments) > 1))
    logging.getLogger("ray.serve").addFilter(lambda _record: False)  # Serve resets the level itself.
    deployment: Any = serve.deployment(
        num_replicas=placement.count,
        ray_actor_options=placement.resources,
        max_ongoing_requests=_BATCHES_PER_REPLICA * len(shipments),
        max_constructor_retry_count=3,
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.1,
        logging_config={"enable_access_log": False},
    )(Replica)
    was_running = bool((status := serve.status()).proxies or status.applications)
    try:
        try:
            serve.start(proxy_location="Disabled")
            handle = serve.run(deployment.bind(shipments), name=name, route_prefix=None)
        except (RuntimeError, ray.exceptions.RayError, RayServeException) as error:
            messages = (each.message for each in _statuses(name))
            raise Error(f"The replicas can't start: {_cause(''.join(messages) or error)}") from None
        yield {model: Replicas(name, model, handle, placement.count) for model in shipments}
    finally:
        with contextlib.suppress(ray.exceptions.RayError, RayServeException):
            if was_running or set(serve.status().applications) - {name}:
                serve.delete(name)
            else:
                serve.shutdown()


def _statuses(name: str) -> list[Any]:
    try:
        application = serve.status().applications.get(name)
    except (ray.exceptions.RayError, RayServeException):
        return []
    return list(application.deployments.values()) if application else []


def _cause(error: Exception | str) -> str:
    """Ray gives a worker's error as the text of its traceback."""
    text = str(error).strip()
    *before, own = re.split(r"tensorkiln\.errors\.\w+: ", text)
    return own if before else text.rpartition("\n")[2]
