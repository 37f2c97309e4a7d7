"""The port, and the HTTP server on it."""

from __future__ import annotations

import socket

import uvicorn
from starlette.applications import Starlette

from tensorkiln import Error, files

_DRAIN_S = 30


def listen(host: str, port: int) -> socket.socket:
    if not host:  # It would mean every interface.
        raise Error("--host is empty. Give an address, such as 127.0.0.1.")
    try:
        bound = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = files.explain(error).partition(" (while")[0]
        raise Error(f"Can't listen on port {port} of {host!r}: {cause}. Choose another --port or --host.") from None
    # Connections inherit it. Without it, a body waits for its headers to be acknowledged, some 40 ms.
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return bound


def http_server(application: Starlette) -> uvicorn.Server:
    """On SIGINT or SIGTERM, it answers the requests that it has taken in, and stops."""
    config = uvicorn.Config(
        application, lifespan="off", ws="none", log_level="error", access_log=False, timeout_graceful_shutdown=_DRAIN_S
    )
    return uvicorn.Server(config)
