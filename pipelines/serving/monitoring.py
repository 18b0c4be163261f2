"""The service's two logs: one JSON line for each request, and one for each prediction through `bentoml.monitor`."""

import json
import logging
import re
import secrets
import sys
import time
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any

import bentoml
from bentoml.monitoring import MonitorBase
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fire_core.logs import log_message

LOG_FIELDS_KEY = "lookout.log_fields"  # in the ASGI scope: a dict that a route adds its own fields to
MAX_PREDICTION_LOG_BYTES = 20 * 1024**2
PREDICTION_LOG_BACKUP_COUNT = 4

_REQUEST_ID = re.compile(r"[!-~]{1,128}")
_MAX_LOGGED_PATH_LENGTH = 200
_MAX_LOGGED_DETECTIONS = 10
_COLUMNS = {  # the role and type of each, in BentoML's terms
    "request_id": ("feature", "categorical"),
    "camera": ("feature", "categorical"),
    "model": ("feature", "categorical"),
    "width": ("feature", "numerical"),
    "height": ("feature", "numerical"),
    "brightness": ("feature", "numerical"),
    "contrast": ("feature", "numerical"),
    "sharpness": ("feature", "numerical"),
    "detection_count": ("prediction", "numerical"),
    "labels": ("prediction", "categorical"),
    "scores": ("prediction", "numerical_sequence"),
    "boxes": ("prediction", "numerical_sequence"),
}


class RequestLogMiddleware:
    """Echoes X-Request-ID, or generates one, and writes one JSON line to stderr for each request."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        start_time = time.perf_counter()
        request_id = Headers(scope=scope).get("x-request-id", "")
        if not _REQUEST_ID.fullmatch(request_id):
            request_id = secrets.token_hex(16)
        fields = scope[LOG_FIELDS_KEY] = {
            "time": _format_current_time(),
            "request_id": request_id,
            "method": scope["method"],
            "path": scope["path"][:_MAX_LOGGED_PATH_LENGTH],
            "status": 500,  # unless a response is sent
        }

        async def send_message(message: Message) -> None:
            if message["type"] == "http.response.start":
                fields["status"] = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            return await self.app(scope, receive, send_message)
        finally:
            fields["duration_ms"] = round(1000 * (time.perf_counter() - start_time), 1)
            with suppress(OSError):
                sys.stderr.write(json.dumps(fields) + "\n")


class _RotatingMonitor(MonitorBase[Any]):
    """Writes JSON lines, rotated by size. BentoML's default monitor rotates daily and never deletes a file."""

    def __init__(self, name: str, directory: Path) -> None:
        super().__init__(name)
        self._path, self._has_failed = directory / f"{name}.jsonl", False
        self._handler = RotatingFileHandler(
            self._path, maxBytes=MAX_PREDICTION_LOG_BYTES, backupCount=PREDICTION_LOG_BACKUP_COUNT, delay=True
        )
        self._handler.handleError = self._report_error  # type: ignore[method-assign]
        with suppress(OSError):  # reported by the first write
            directory.mkdir(parents=True, exist_ok=True)

    def export_schema(self, columns_schema: dict[str, dict[str, str]]) -> None:
        """Write nothing: every line names its columns."""

    def export_data(self, datas: dict[str, deque[Any]]) -> None:
        for values in zip(*datas.values(), strict=True):
            line = json.dumps({"time": _format_current_time(), **dict(zip(datas, values, strict=True))})
            self._handler.handle(logging.makeLogRecord({"msg": line}))

    def _report_error(self, record: logging.LogRecord) -> None:
        if not self._has_failed:
            self._has_failed = True
            log_message(f"warning: {self._path}: {sys.exception()}; predictions are not being logged")


def log_prediction(directory: Path, report: dict[str, Any], **features: Any) -> None:
    """Append `report`, with its best 10 boxes and no pixels, and `features` to predictions.jsonl in `directory`."""
    detections = report["detections"][:_MAX_LOGGED_DETECTIONS]
    values = report | features | {"detection_count": len(report["detections"])}
    for column, key in (("labels", "label"), ("scores", "score"), ("boxes", "box")):
        values[column] = [detection[key] for detection in detections]
    with bentoml.monitor("predictions", _RotatingMonitor, {"directory": directory}) as monitor:  # type: ignore[call-overload]
        for name, (role, data_type) in _COLUMNS.items():
            monitor.log(values.get(name), name, role, data_type)


def _format_current_time() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
