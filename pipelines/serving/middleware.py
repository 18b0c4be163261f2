"""ASGI middleware: authentication, the path allowlist, and draining of rejected uploads."""

import asyncio
import hashlib
import hmac
import ipaddress
import os
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fire_core.errors import LookoutError

TOKEN_VARIABLE, TOKEN_FILE_VARIABLE = "LOOKOUT_TOKEN", "LOOKOUT_TOKEN_FILE"
METRICS_TOKEN_VARIABLE = "LOOKOUT_METRICS_TOKEN"
_MIN_TOKEN_LENGTH = 16
_TOKEN_HINT = f"set {TOKEN_VARIABLE} or {TOKEN_FILE_VARIABLE}; `openssl rand -hex 16` makes a token"
_HOST_HEADER = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:]+))(?::\d*)?")
_DRAIN_TIMEOUT_SECONDS = 10


def read_token(file: Path | None = None, variable: str = TOKEN_VARIABLE) -> str | None:
    """Return the token from `file`, `variable` or the file that `variable`_FILE names, or None.

    A token is never a command-line argument, which other users of a machine can read.
    """
    token, source, file_variable = os.environ.get(variable), variable, f"{variable}_FILE"
    if file is None and token and os.environ.get(file_variable):
        raise LookoutError(f"{variable} and {file_variable} are both set; unset one")
    if token_path := file or os.environ.get(file_variable):
        try:
            token, source = Path(token_path).read_text("utf-8-sig", "replace"), str(token_path)
        except OSError as error:
            raise LookoutError(f"{token_path}: {error.strerror}") from error
    elif not token:
        return None
    if not re.fullmatch(rf"[!-~]{{{_MIN_TOKEN_LENGTH},}}", token.strip()):
        raise LookoutError(f"{source}: a token is {_MIN_TOKEN_LENGTH} or more ASCII characters, with no space in it")
    return token.strip()


def read_metrics_token() -> str | None:
    """Return the token that allows /metrics and nothing else, or None."""
    token = read_token(variable=METRICS_TOKEN_VARIABLE)
    if token and token == read_token():
        raise LookoutError(f"{METRICS_TOKEN_VARIABLE} must differ from the token that allows inference")
    return token


@lru_cache(64)
def is_loopback(address: str) -> bool:
    """Return whether `address` is a loopback IP address."""
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return False
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def check_exposure(host: str, token: str | None) -> None:
    """Raise LookoutError if `host` is not a loopback address and there is no token."""
    if token is None and not is_loopback(host):
        raise LookoutError(f"other machines can reach {host}, so the service needs a token: {_TOKEN_HINT}")


class AuthMiddleware:
    """Requires the token outside `public_paths`. Without a token, accepts only same-origin loopback requests."""

    def __init__(self, app: ASGIApp, public_paths: frozenset[str], token: str | None = None) -> None:
        """`token` defaults to the environment's."""
        token, metrics_token = token or read_token(), read_metrics_token()
        self.app, self._public_paths = app, public_paths
        self._token_digest = _hash_token(token) if token else None
        self._metrics_token_digest = _hash_token(metrics_token) if metrics_token else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection = self._build_rejection(scope) if scope["type"] == "http" else None
        await (rejection or self.app)(scope, receive, send)

    def _build_rejection(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        if self._token_digest is None:
            reason = _check_local_request(scope, headers)
            return (
                JSONResponse({"error": f"{reason}, and the service has no token: {_TOKEN_HINT}"}, 403)
                if reason
                else None
            )
        if scope["path"] in self._public_paths or is_page_request(scope):
            return None
        # A browser never adds this header by itself, so a token also prevents cross-site request forgery.
        scheme, _, bearer_token = headers.get("authorization", "").partition(" ")
        is_metrics_request = scope["path"] == "/metrics"
        accepted_digests = filter(
            None, [self._token_digest, self._metrics_token_digest if is_metrics_request else None]
        )
        digest = _hash_token(bearer_token.strip())
        if scheme.lower() == "bearer" and any(hmac.compare_digest(digest, accepted) for accepted in accepted_digests):
            return None
        reason = "the token is wrong" if bearer_token else "send the token in the header 'Authorization: Bearer TOKEN'"
        if is_metrics_request:
            reason += f"; {METRICS_TOKEN_VARIABLE} sets a token that allows /metrics alone"
        return JSONResponse({"error": reason}, 401, {"WWW-Authenticate": "Bearer"})


def is_page_request(scope: Scope) -> bool:
    """Return whether the request is for / and accepts HTML. Other clients get JSON from the same path."""
    return scope["path"] == "/" and "text/html" in Headers(scope=scope).get("accept", "").lower()


def _hash_token(token: str) -> bytes:
    """Return a fixed-length digest, so that a comparison does not leak the token's length."""
    return hashlib.sha256(token.encode()).digest()


def _check_local_request(scope: Scope, headers: Headers) -> str | None:
    """Return why the request is not a same-origin loopback request, or None."""
    # Behind a proxy on this machine, the client is the one that X-Forwarded-For names.
    if not all(scope.get(endpoint) and is_loopback(scope[endpoint][0]) for endpoint in ("server", "client")):
        return "the request did not come over loopback"
    # The Host check prevents DNS rebinding, and the Origin check prevents cross-site form posts.
    host = headers.get("host", "localhost").lower()
    parts = _HOST_HEADER.fullmatch(host)
    name = (parts["ipv6"] or parts["name"].removesuffix(".")) if parts else ""
    if not (is_loopback(name) or name.rpartition(".")[2] == "localhost"):
        return "the Host header is neither localhost nor a loopback address"
    if "origin" in headers and headers["origin"].lower().partition("://")[2] != host:
        return "the request came from another site's page"
    return None


class PathAllowlistMiddleware:
    """Answers 404 outside `paths`. BentoML keeps metrics for each requested path, which would grow without bound."""

    def __init__(self, app: ASGIApp, paths: frozenset[str]) -> None:
        self.app, self._paths = app, paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        elif scope["type"] == "http" and scope["path"] not in self._paths:
            await JSONResponse({"error": "no such path; /docs.json lists them"}, 404)(scope, receive, send)
        else:
            await self.app(scope, receive, send)


class DrainBodyMiddleware:
    """Discards the rest of the request body after an early response.

    Closing a connection with unread bytes resets it, and a client that is still sending never reads the response.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self.app(scope, receive, send)
        has_more_body = True

        async def receive_message() -> Message:
            nonlocal has_more_body
            message = await receive()
            has_more_body = message.get("more_body", False)
            return message

        async def send_message(message: Message) -> None:
            if not has_more_body or message["type"] != "http.response.body" or message.get("more_body"):
                return await send(message)
            await send({**message, "more_body": True})  # Content-Length tells the client that the body is complete
            with suppress(TimeoutError):
                async with asyncio.timeout(_DRAIN_TIMEOUT_SECONDS):
                    while has_more_body:
                        await receive_message()
            return await send({"type": "http.response.body"})

        return await self.app(scope, receive_message, send_message)
