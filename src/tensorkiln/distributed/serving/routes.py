"""The HTTP routes, and the limits on what they take in."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Protocol

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tensorkiln import Error, InputError, PluginError, __version__
from tensorkiln.distributed.runner import Answer
from tensorkiln.distributed.serving import protocol
from tensorkiln.distributed.serving.batcher import Batcher
from tensorkiln.distributed.serving.metrics import Metrics
from tensorkiln.distributed.signature import Signature, Tensors

_BODY_TIMEOUT_S = 60


class Backend(Protocol):
    slots: int

    async def send(self, requests: Sequence[Tensors]) -> Sequence[Answer]: ...

    async def count_running(self) -> int: ...


@dataclass(frozen=True)
class Limits:
    request_bytes: int
    queue: int


class Routes:
    def __init__(self, model: str, signature: Signature, backend: Backend, limits: Limits) -> None:
        self._model, self._signature, self._backend, self._limits = model, signature, backend, limits
        self._batcher = Batcher(signature, self._send, backend.slots)
        self._metrics = Metrics()
        self._queued = 0

    def application(self) -> Starlette:
        routes = [
            Route("/v2", self._server_metadata),
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._ready),
            Route("/metrics", self._report),
        ]
        for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
            routes += [
                Route(model, self._model_metadata),
                Route(f"{model}/ready", self._ready),
                Route(f"{model}/infer", self._infer, methods=["POST"]),
            ]
        return Starlette(routes=routes, exception_handlers={HTTPException: _refusal})

    async def _server_metadata(self, _request: Request) -> Response:
        return JSONResponse({"name": "tensorkiln", "version": __version__, "extensions": ["binary_tensor_data"]})

    async def _live(self, _request: Request) -> Response:
        return JSONResponse({"live": True})

    async def _ready(self, request: Request) -> Response:
        self._check_model(request)
        ready = await self._backend.count_running() > 0
        name = {"name": self._model} if request.path_params else {}
        return JSONResponse({**name, "ready": ready}, HTTPStatus.OK if ready else HTTPStatus.SERVICE_UNAVAILABLE)

    async def _report(self, _request: Request) -> Response:
        self._metrics.replicas.set(await self._backend.count_running())
        self._metrics.queued.set(self._queued)
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _model_metadata(self, request: Request) -> Response:
        self._check_model(request)
        return JSONResponse(
            {
                "name": self._model,
                "versions": [protocol.VERSION],
                "platform": "tensorkiln_engine",
                "inputs": list(map(protocol.describe, self._signature.inputs)),
                "outputs": list(map(protocol.describe, self._signature.outputs)),
            }
        )

    async def _infer(self, request: Request) -> Response:
        started, code = time.perf_counter(), int(HTTPStatus.INTERNAL_SERVER_ERROR)
        try:
            self._check_model(request)
            self._check_limits(request)
            response = await self._answer(request)
            code = response.status_code
            self._metrics.seconds.observe(time.perf_counter() - started)
            return response
        except HTTPException as refusal:
            code = refusal.status_code
            raise
        finally:
            self._metrics.requests.labels(int(code)).inc()

    async def _answer(self, request: Request) -> Response:
        self._queued += 1
        try:
            body = await self._read(request)
            inference = protocol.decode(body, request.headers.get(protocol.HEADER_LENGTH), self._signature)
            results = await self._batcher.run(inference.inputs)
        except (InputError, PluginError) as error:
            raise HTTPException(HTTPStatus.BAD_REQUEST, str(error)) from None
        except Error as error:
            raise HTTPException(HTTPStatus.INTERNAL_SERVER_ERROR, str(error)) from None
        finally:
            self._queued -= 1
        body, length = protocol.encode(self._model, inference, results)
        if length is None:
            return Response(body, media_type="application/json")
        return Response(body, headers={protocol.HEADER_LENGTH: str(length)}, media_type="application/octet-stream")

    async def _send(self, requests: Sequence[Tensors]) -> Sequence[Answer]:
        self._metrics.batches.observe(len(requests))
        return await self._backend.send(requests)

    async def _read(self, request: Request) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(_BODY_TIMEOUT_S):
                async for chunk in request.stream():
                    self._check_size(len(body) + len(chunk))
                    body += chunk
        except (TimeoutError, ClientDisconnect):
            raise HTTPException(
                HTTPStatus.REQUEST_TIMEOUT, f"The body did not arrive within {_BODY_TIMEOUT_S} seconds."
            ) from None
        return bytes(body)

    def _check_model(self, request: Request) -> None:
        model, version = request.path_params.get("model"), request.path_params.get("version")
        if model not in (None, self._model) or version not in (None, protocol.VERSION):
            raise HTTPException(
                HTTPStatus.NOT_FOUND, f"This server has only the model {self._model!r}, in version {protocol.VERSION}."
            )

    def _check_limits(self, request: Request) -> None:
        if request.headers.get("content-encoding", "identity") != "identity":
            raise HTTPException(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "The body is compressed. Send it as it is.")
        self._check_size(int(request.headers.get("content-length", 0)))
        if self._queued >= self._limits.queue:
            raise HTTPException(
                HTTPStatus.TOO_MANY_REQUESTS,
                f"The queue is full, at {self._limits.queue} requests. Try again, or raise --max-queue.",
                {"Retry-After": "1"},
            )

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self._limits.request_bytes:
            raise HTTPException(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"The request is over {self._limits.request_bytes:,} bytes. "
                "Send fewer rows or binary tensors, or raise --max-request-size.",
            )


async def _refusal(_request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)
