"""The HTTP routes, and the limits on what they take in."""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Protocol

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tensorkiln import Error, InputError, PluginError, __version__
from tensorkiln.ray.runner import Answer
from tensorkiln.ray.serving import protocol
from tensorkiln.ray.serving.batcher import Batcher
from tensorkiln.ray.serving.metrics import Metrics
from tensorkiln.ray.serving.offloading import Offloader
from tensorkiln.ray.serving.uploads import Uploads
from tensorkiln.ray.signature import Signature, Tensors

_JSON_NUMBER_BYTES = 20


class Backend(Protocol):
    slots: int

    async def send(self, requests: Sequence[Tensors]) -> Sequence[Answer]: ...

    async def count_running(self) -> int: ...


@dataclass(frozen=True)
class Limits:
    request_bytes: int
    queue: int


class Served:
    """One model, with its own queue."""

    def __init__(self, name: str, signature: Signature, backend: Backend, metrics: Metrics) -> None:
        self.name, self.signature, self.backend = name, signature, backend
        self.batcher = Batcher(signature, self._send, backend.slots)
        self.queued = 0
        self._batches = metrics.batches.labels(name)

    async def _send(self, requests: Sequence[Tensors]) -> Sequence[Answer]:
        self._batches.observe(len(requests))
        return await self.backend.send(requests)


class Routes:
    def __init__(self, models: Mapping[str, tuple[Signature, Backend]], limits: Limits, offloader: Offloader) -> None:
        self._limits, self._offloader, self._metrics = limits, offloader, Metrics()
        self._models = {name: Served(name, *parts, self._metrics) for name, parts in models.items()}
        self._uploads = Uploads(limits.request_bytes, limits.request_bytes * limits.queue)

    def application(self) -> Starlette:
        routes = [
            Route("/v2", self._server_metadata),
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._ready),
            Route("/v2/repository/index", self._index, methods=["POST"]),
            Route("/metrics", self._report),
        ]
        for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
            routes += [
                Route(model, self._model_metadata),
                Route(f"{model}/config", self._model_config),
                Route(f"{model}/ready", self._model_ready),
                Route(f"{model}/infer", self._infer, methods=["POST"]),
            ]
        return Starlette(routes=routes, exception_handlers={HTTPException: _refusal})

    async def _server_metadata(self, _request: Request) -> Response:
        extensions = ["binary_tensor_data", "model_configuration"]
        return JSONResponse({"name": "tensorkiln", "version": __version__, "extensions": extensions})

    async def _live(self, _request: Request) -> Response:
        return JSONResponse({"live": True})

    async def _running(self) -> dict[str, int]:
        counts = await asyncio.gather(*(model.backend.count_running() for model in self._models.values()))
        return dict(zip(self._models, counts, strict=True))

    async def _ready(self, _request: Request) -> Response:
        return _readiness(all((await self._running()).values()))

    async def _model_ready(self, request: Request) -> Response:
        model = self._model(request)
        return _readiness(await model.backend.count_running() > 0, name=model.name)

    async def _index(self, _request: Request) -> Response:
        states = {name: "READY" if count else "UNAVAILABLE" for name, count in (await self._running()).items()}
        return JSONResponse([{"name": name, "version": protocol.VERSION, "state": states[name]} for name in states])

    async def _report(self, _request: Request) -> Response:
        for name, count in (await self._running()).items():
            self._metrics.replicas.labels(name).set(count)
            self._metrics.queued.labels(name).set(self._models[name].queued)
        self._metrics.uploading.set(self._uploads.held_bytes)
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _model_metadata(self, request: Request) -> Response:
        model = self._model(request)
        return JSONResponse(protocol.model_metadata(model.name, model.signature))

    async def _model_config(self, request: Request) -> Response:
        model = self._model(request)
        return JSONResponse(protocol.model_config(model.name, model.signature))

    async def _infer(self, request: Request) -> Response:
        started, code, name = time.perf_counter(), int(HTTPStatus.INTERNAL_SERVER_ERROR), ""
        try:
            name = (model := self._model(request)).name
            self._check_limits(model, request)
            response = await self._answer(model, request)
            code = response.status_code
            self._metrics.seconds.labels(name).observe(time.perf_counter() - started)
            return response
        except HTTPException as refusal:
            code = refusal.status_code
            raise
        finally:
            self._metrics.requests.labels(name, int(code)).inc()

    async def _answer(self, model: Served, request: Request) -> Response:
        body = await self._uploads.read(request)
        self._check_queue(model)
        model.queued += 1
        try:
            inference = await self._decode(model, body, request.headers.get(protocol.HEADER_LENGTH))
            del body
            body, length = await self._encode(model, inference, await model.batcher.run(inference.inputs))
        except (InputError, PluginError) as error:
            raise HTTPException(HTTPStatus.BAD_REQUEST, str(error)) from None
        except Error as error:
            raise HTTPException(HTTPStatus.INTERNAL_SERVER_ERROR, str(error)) from None
        finally:
            model.queued -= 1
        if length is None:
            return Response(body, media_type="application/json")
        return Response(body, headers={protocol.HEADER_LENGTH: str(length)}, media_type="application/octet-stream")

    async def _decode(self, model: Served, body: bytes, header_length: str | None) -> protocol.Inference:
        length = protocol.json_length(body, header_length)
        return await self._offloader.run(length, functools.partial(protocol.decode, body, length, model.signature))

    async def _encode(self, model: Served, inference: protocol.Inference, results: Tensors) -> tuple[bytes, int | None]:
        numbers = sum(results[name].size for name, binary in inference.outputs.items() if not binary)
        work = functools.partial(protocol.encode, model.name, inference.id, inference.outputs, results)
        return await self._offloader.run(numbers * _JSON_NUMBER_BYTES, work)

    def _model(self, request: Request) -> Served:
        name, version = request.path_params["model"], request.path_params.get("version", protocol.VERSION)
        if name not in self._models or version != protocol.VERSION:
            names = ", ".join(map(repr, self._models))
            raise HTTPException(HTTPStatus.NOT_FOUND, f"This server has only {names}, in version {protocol.VERSION}.")
        return self._models[name]

    def _check_limits(self, model: Served, request: Request) -> None:
        if request.headers.get("content-encoding", "identity") != "identity":
            raise HTTPException(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "The body is compressed. Send it as it is.")
        self._uploads.check_size(int(request.headers.get("content-length", 0)))
        self._check_queue(model)

    def _check_queue(self, model: Served) -> None:
        if model.queued >= self._limits.queue:
            raise HTTPException(
                HTTPStatus.TOO_MANY_REQUESTS,
                f"The queue is full, at {self._limits.queue} requests. Try again, or raise --max-queue.",
                {"Retry-After": "1"},
            )


def _readiness(ready: bool, **fields: str) -> Response:
    return JSONResponse({**fields, "ready": ready}, HTTPStatus.OK if ready else HTTPStatus.SERVICE_UNAVAILABLE)


async def _refusal(_request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)
