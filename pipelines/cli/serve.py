"""`lookout serve`."""

import ipaddress
import signal
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

import typer

from fire_core.errors import LookoutError
from pipelines.cli.options import Port
from pipelines.workspace import layout

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Host = Annotated[str, typer.Option(metavar="ADDRESS", help="Any address but loopback needs a token.")]
TokenFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Holds the token that requests must bear. Or set LOOKOUT_TOKEN.")
]


def serve(port: Port = 3000, host: Host = "127.0.0.1", token_file: TokenFile = None) -> None:
    """Serve the champion, through promotions and rollbacks: a page, and POST /detect with the multipart field image."""
    from fire_core.inference.bundle import Bundle
    from fire_core.logs import log_message
    from pipelines.serving.bento import ensure_bento
    from pipelines.serving.middleware import check_exposure, read_token
    from pipelines.serving.status_messages import SERVING_PREFIX
    from pipelines.serving.supervisor import supervise_service
    from pipelines.workspace.lifecycle import check_format
    from pipelines.workspace.processes import find_free_port

    address, token = parse_address(host), read_token(token_file)
    check_exposure(str(address), token)
    check_format()
    if not layout.CHAMPION.exists():
        raise LookoutError(f"{Path.cwd()}: there is no champion here yet; `lookout run` makes one")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        port, tag = find_free_port(port), ensure_bento(Bundle.open(layout.CHAMPION.resolve()))
        with closing(supervise_service(tag, str(address), port, token)) as status_messages:
            while not (line := next(status_messages)).startswith(SERVING_PREFIX):
                log_message(line)
            print_listening_message(line, address, port)
            header = '-H "Authorization: Bearer TOKEN" ' if token else ""
            print(f"  curl {header}-F image=@photo.jpg {format_url(address, port)}/detect", flush=True)
            for line in status_messages:
                log_message(line)


def parse_address(host: str) -> Address:
    """Return the IP address that the option --host names."""
    try:
        return ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        raise LookoutError(f"--host {host}: not an IP address, such as 127.0.0.1 or 0.0.0.0") from None


def format_url(address: Address, port: int) -> str:
    """Return the URL at which this machine reaches a server that is bound to `address`."""
    loopback = "::1" if address.version == 6 else "127.0.0.1"
    host = loopback if address.is_unspecified else address
    return f"http://[{host}]:{port}" if address.version == 6 else f"http://{host}:{port}"


def print_listening_message(prefix: str, address: Address, port: int) -> None:
    """Print `prefix`, followed by where the server listens and how to stop it."""
    suffix = " and this machine's other addresses" if address.is_unspecified else ""
    print(f"{prefix} at {format_url(address, port)}{suffix}. Ctrl-C stops it.", flush=True)
