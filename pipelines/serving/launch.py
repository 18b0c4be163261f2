"""Serves the bento that this file is in, in one process that opens one port: `python -P launch.py`.

`bentoml serve` also opens its supervisor's control port, through which any user of the machine can start programs.
This is run by its path and imports no other project module, so that all code comes from the bento.
"""

import logging
import os
import signal
import socket
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

SHUTDOWN_TIMEOUT_SECONDS = 10

_BACKLOG = 2048


@click.command(help="Serve this bento, on its HTTP port alone.")
@click.option("--host", default="127.0.0.1", show_default=True, help="Any address but loopback needs a token.")
@click.option("--port", default=3000, show_default=True)
def main(host: str, port: int) -> None:
    """Serve the bento that contains this file."""
    logging.basicConfig(format="%(asctime)s [%(levelname)s] %(message)s")
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again once it has stopped
        signal.signal(signal_number, lambda *_: sys.exit())
    with tempfile.TemporaryDirectory(prefix="lookout-metrics-") as metrics_directory:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics_directory  # read when prometheus_client is imported
        _serve_bento(Path(__file__).resolve().parents[3], host, port)


def _serve_bento(bento_directory: Path, host: str, port: int) -> None:
    import bentoml
    import uvicorn

    service: Any = bentoml.load(str(bento_directory), standalone_load=True)
    service.inner.check_address()
    context = bentoml.server_context  # the labels of BentoML's metrics
    context.bento_name, context.bento_version = service.bento.tag.name, service.bento.tag.version
    context.service_name, context.service_routes = service.name, [api.route for api in service.apis.values()]
    # h11, since uvicorn's faster parser, httptools, would keep headers of any size in memory.
    config = uvicorn.Config(
        service.to_asgi(),
        loop="uvloop",
        http="h11",
        lifespan="on",
        backlog=_BACKLOG,
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    server = uvicorn.Server(config)
    try:
        # Bound before the model loads, so that the port is open when the service reports that it is serving.
        listener = open_listener(host, port)
    except OSError as error:
        sys.exit(error.strerror)
    server.run([listener])
    if not server.started:
        sys.exit(1)


def open_listener(host: str, port: int) -> socket.socket:
    """Return a listening socket for the IPv4 or IPv6 address `host`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=":" in host)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # avoids a 40 ms delay after the headers
    return listener


if __name__ == "__main__":
    main()
