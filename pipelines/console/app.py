"""The console's application: its page, its guards and its error responses."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from fire_core.errors import LookoutError
from fire_core.events.database import NotFoundError, StoreError
from fire_core.events.store import EventStore
from pipelines.console import api
from pipelines.serving.middleware import AuthMiddleware
from pipelines.serving.pages import build_file_response, list_assets

_PAGE_DIRECTORY = Path(__file__).with_name("page")
_MAX_BODY_BYTES = 64 * 1024


def build_app(store: EventStore, token: str | None = None) -> FastAPI:
    """Return the console of `store`. `token` defaults to the environment's."""
    app = FastAPI(
        openapi_url=None,  # this also disables the documentation pages, which load scripts from other sites
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.store = store
    app.include_router(api.router, prefix="/api")
    files = {"/": _PAGE_DIRECTORY / "index.html"} | list_assets(_PAGE_DIRECTORY)
    for path in files:
        app.add_route(path, lambda request: build_file_response(files[request.scope["path"]]))
    app.add_route("/livez", lambda _: Response())
    for error_class in (LookoutError, HTTPException, RequestValidationError):
        app.add_exception_handler(error_class, _build_error_response)
    app.middleware("http")(_add_privacy_headers)
    app.add_middleware(RequestBodyLimitMiddleware, _MAX_BODY_BYTES)
    app.add_middleware(AuthMiddleware, frozenset({*files, "/livez"}), token)
    return app


async def _add_privacy_headers(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    response = await call_next(request)
    response.headers.setdefault("Cache-Control", "no-store")
    response.headers["X-Content-Type-Options"] = "nosniff"
    # An <img> on another site sends no Origin header, so AuthMiddleware would accept its request.
    response.headers["Cross-Origin-Resource-Policy"] = "same-origin"
    return response


async def _build_error_response(_: Request, error: Exception) -> Response:
    match error:
        case HTTPException():
            return JSONResponse({"error": error.detail}, error.status_code, error.headers)
        case RequestValidationError():
            reason = "; ".join(f"{item['loc'][-1]}: {item['msg']}" for item in error.errors())
            return JSONResponse({"error": reason}, 400)
    status = 404 if isinstance(error, NotFoundError) else 503 if isinstance(error, StoreError) else 400
    return JSONResponse({"error": str(error)}, status)
