"""`tensorkiln serve`."""

from __future__ import annotations

import contextlib
import logging
import re
import socket
from collections.abc import Sequence
from pathlib import Path

import click

from tensorkiln.cli import options, ray_options
from tensorkiln.cli.text import echo
from tensorkiln.errors import Error

log = logging.getLogger(__name__)


@click.command()
@click.argument("engine_paths", metavar="ENGINE...", nargs=-1, required=True)
@click.option(
    "--host",
    metavar="HOST",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on. There is no authentication, so open it only to a network that you trust.",
)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option(
    "--max-request-size",
    callback=options.parse_bytes,
    default="64M",
    show_default=True,
    metavar="BYTES",
    help="A larger request gets 413.",
)
@click.option(
    "--max-queue",
    type=click.IntRange(min=1),
    default=128,
    show_default=True,
    help="The most requests for a model that have arrived whole and are not yet answered. A further one gets 429.",
)
@ray_options.cluster_options
def serve(
    *,
    engine_paths: Sequence[str],
    host: str,
    port: int,
    max_request_size: int,
    max_queue: int,
    address: str | None,
    workers: int | None,
    batch_size: int | None,
    independent_rows: bool,
    device: str | None,
    threads: int | None,
    plugins: Sequence[str],
) -> None:
    """Serve engines over HTTP, with Ray Serve.

    It speaks the Open Inference Protocol (KServe v2), as tritonclient does, and batches requests that arrive
    together. Each model is named after its engine's file. Ctrl-C or SIGTERM stops it.
    """
    if not max_request_size:
        raise click.BadParameter("it must be more than 0.", param_hint="--max-request-size")
    with ray_options.needing_ray():
        from tensorkiln.ray import cluster, engine_payload, signature
        from tensorkiln.ray.serving import deployment, listener, offloading, routes

    models: dict[str, engine_payload.Model] = {}
    for path in engine_paths:
        if (name := Path(path).stem) in models:
            raise Error(f"{models[name].path!r} and {path!r} would both be the model {name!r}. Rename one.")
        try:
            models[name] = engine_payload.Model(
                path, device=device, plugins=plugins, batch_size=batch_size, vouched=independent_rows
            )
        except Error as error:
            error.args = (f"For {name}: " * (len(engine_paths) > 1) + str(error),)
            raise
        if models[name].signature.lacks_proof:
            log.info("%s%s", f"For {name}: " * (len(engine_paths) > 1), signature.UNPROVED)
    with (
        contextlib.suppress(KeyboardInterrupt),
        listener.listen(host, port) as bound,
        contextlib.closing(offloading.Offloader()) as offloader,
        cluster.connected(address),
    ):
        endpoint = cluster.host_and_port(*bound.getsockname()[:2])
        shipments = {name: model.ship(workers, threads) for name, model in models.items()}
        # Named for the port, so that it replaces what a killed server on that port left behind, and nothing else.
        application = re.sub(r"\W", "-", f"tensorkiln-{socket.gethostname()}-{endpoint}")
        with deployment.deployed(application, shipments) as backends:
            parts = {name: (model.signature, backends[name]) for name, model in models.items()}
            served = routes.Routes(parts, routes.Limits(max_request_size, max_queue), offloader)
            echo(f"Serving {', '.join(models)} at http://{endpoint}")
            listener.http_server(served.application()).run([bound])
