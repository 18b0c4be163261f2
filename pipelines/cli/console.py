"""`lookout console`."""

import signal
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

import typer

from fire_core.errors import LookoutError
from pipelines.cli.options import Port
from pipelines.cli.serve import Host, TokenFile, parse_address, print_listening_message

_SHUTDOWN_TIMEOUT_SECONDS = 3


def serve_console(
    port: Port = 3001,
    host: Host = "127.0.0.1",
    token_file: TokenFile = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="Instead of cameras.yaml.")] = None,
) -> None:
    """Serve the page for whoever is on duty: open events, verdicts, mutes, cameras and history."""
    import uvicorn

    from fire_core.logs import log_message
    from pipelines.config.event_store import open_event_store
    from pipelines.console.app import build_app
    from pipelines.serving.launch import open_listener
    from pipelines.serving.middleware import check_exposure, read_metrics_token, read_token

    address, token = parse_address(host), read_token(token_file)
    check_exposure(str(address), token)
    read_metrics_token()  # AuthMiddleware reads it too, but only after the server has started
    try:
        listener = open_listener(str(address), port)
    except OSError as error:
        raise LookoutError(f"port {port}: {error.strerror}") from error
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with listener, closing(open_event_store(config)) as store, suppress(KeyboardInterrupt):
        if not store.exists:
            log_message(f"{store.name} does not exist yet. Run `lookout watch` in this directory, {Path.cwd()}.")
        server_config = uvicorn.Config(
            build_app(store, token),
            http="h11",  # httptools would keep headers of any size in memory
            ws="none",
            log_level="warning",
            server_header=False,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        print_listening_message("The console is", address, listener.getsockname()[1])
        uvicorn.Server(server_config).run([listener])
