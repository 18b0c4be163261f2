"""Requests to a webhook or a heartbeat URL, with a deadline for the whole request."""

import json
import socket
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import httpx

from fire_core.errors import LookoutError

TIMEOUT_SECONDS = 30
_CONNECT_TIMEOUT_SECONDS = 10


class WebhookStatusError(LookoutError):
    def __init__(self, status: int, label: str = "the webhook") -> None:
        super().__init__(f"{label} responded with status {status}")
        self.status = status


class WebhookTimeoutError(LookoutError):
    """The receiver accepted the connection, but sent no status before the deadline."""


class Cancellation(threading.Event):
    """An event that, when set, interrupts blocked httpx requests by shutting down their sockets.

    httpx's timeouts apply to each read, so they do not end a response that arrives one byte at a time.
    """

    def __init__(self) -> None:
        super().__init__()
        self._sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._sockets_lock = threading.Lock()

    def register_request(self, request: httpx.Request) -> None:
        """Track the sockets that `request` opens. Pass this method to httpx as a `request` event hook."""
        request.extensions["trace"] = self._record_socket

    def set(self) -> None:
        super().set()
        with self._sockets_lock:
            for connection in self._sockets:
                with suppress(OSError):  # already closed
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)  # SSLSocket's override is not thread-safe

    def _record_socket(self, event_name: str, info: dict[str, Any]) -> None:
        if event_name.endswith(("connect_tcp.complete", "start_tls.complete")):
            with self._sockets_lock:
                self._sockets.add(info["return_value"].get_extra_info("socket"))
            if self.is_set():
                self.set()


def check_webhook_url(url: str, label: str = "the webhook") -> None:
    """Raise LookoutError unless `url` is an HTTP or HTTPS URL with a host."""
    try:
        parsed = httpx.URL(url)
        is_valid = parsed.scheme in ("http", "https") and parsed.host
    except (httpx.InvalidURL, UnicodeError):
        is_valid = False
    if not is_valid:
        raise LookoutError(f"{label} is not a valid http:// or https:// address")


def post_json(url: str, message: Mapping[str, Any], timeout: float = TIMEOUT_SECONDS) -> None:
    """POST `message`, as `send_request` does."""
    content = json.dumps(message, ensure_ascii=False).encode(errors="replace")  # a name may hold surrogate escapes
    send_request("POST", url, content, timeout)


def send_request(
    method: str, url: str, json_content: bytes | None, timeout: float = TIMEOUT_SECONDS, label: str = "the webhook"
) -> None:
    """Send a request, and raise LookoutError unless a 2xx status arrives within `timeout` seconds.

    The response body is never read. Errors omit `url`, because a webhook's path is often its secret.
    """
    headers = {"Content-Type": "application/json"} if json_content else {}
    cancellation = Cancellation()
    deadline = threading.Timer(timeout, cancellation.set)
    deadline.daemon = True
    deadline.start()
    try:
        with (
            httpx.Client(
                timeout=httpx.Timeout(None, connect=min(timeout, _CONNECT_TIMEOUT_SECONDS)),
                event_hooks={"request": [cancellation.register_request]},
            ) as client,
            client.stream(method, url, content=json_content, headers=headers) as response,
        ):
            if not response.is_success:
                raise WebhookStatusError(response.status_code, label)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        if cancellation.is_set() and not isinstance(error, httpx.ConnectTimeout):
            raise WebhookTimeoutError(f"{label} did not respond within {timeout:g} s") from None
        raise LookoutError(f"{label} cannot be reached ({type(error).__name__})") from None
    finally:
        deadline.cancel()
