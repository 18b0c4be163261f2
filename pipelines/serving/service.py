"""The BentoML service. A bento holds it, fire_core and one bundle, and needs no workspace, MLflow or torch."""

import gc
import os
import signal
from functools import partial
from pathlib import Path
from typing import Any

import bentoml
import click
from bentoml._internal.server.http.instruments import RunnerTrafficMetricsMiddleware
from bentoml._internal.utils.analytics import usage_stats
from prometheus_client import generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import Request

from fire_core.drift import DATABASE_FILE, DriftMonitor, get_training_summary
from fire_core.errors import LookoutError
from pipelines.serving import routes
from pipelines.serving.admission import AdmissionController, TiledQueue
from pipelines.serving.camera_metrics import build_camera_registry
from pipelines.serving.middleware import (
    AuthMiddleware,
    DrainBodyMiddleware,
    PathAllowlistMiddleware,
    check_exposure,
    read_metrics_token,
    read_token,
)
from pipelines.serving.model import ModelHost
from pipelines.serving.monitoring import LOG_FIELDS_KEY, RequestLogMiddleware, log_prediction
from pipelines.serving.schemas import DetectRequest
from pipelines.serving.status_messages import (
    CHAMPION_LINK_VARIABLE,
    ERROR_PREFIX,
    MONITORING_DIRECTORY_VARIABLE,
    write_status_message,
)

_BUNDLE_DIRECTORY = Path(__file__).parents[2] / "bundle"
_HEALTH_PATHS = frozenset({"/livez", "/healthz", "/readyz"})
_BENTOML_PATHS = _HEALTH_PATHS | {"/metrics", "/schema.json"}
_MOUNT_NAME = "lookout"
# A container's loopback is unreachable from outside, so there the service binds every address and needs a token.
_DEFAULT_HOST = "0.0.0.0" if os.environ.get("BENTOML_CONTAINERIZED") else "127.0.0.1"

# `bentoml serve` sends usage reports, and has cached this variable before it imports this module.
os.environ["BENTOML_DO_NOT_TRACK"] = "true"
usage_stats.do_not_track.cache_clear()


class _GuardedService(bentoml.Service):  # type: ignore[misc, name-defined]
    def to_asgi(self, is_main: bool = True) -> Any:
        """Remove the routes and middleware that BentoML's public API can neither disable nor precede.

        Its /detect would shadow the mounted one, and `add_asgi_middleware` adds layers only inside its metrics layer.
        """
        app = super().to_asgi(is_main)
        app.router.routes[:] = [
            route for route in app.routes if route.path in _BENTOML_PATHS or route.name == _MOUNT_NAME
        ]
        # Nothing reads its spans or its request context, and its timer outlives each request by a minute.
        kept_classes = (RunnerTrafficMetricsMiddleware, AuthMiddleware)
        app.user_middleware[:] = [layer for layer in app.user_middleware if layer.cls in kept_classes]
        app.add_exception_handler(HTTPException, routes.build_error_response)
        app.add_middleware(PathAllowlistMiddleware, _BENTOML_PATHS | {route.path for route in routes.app.routes})  # type: ignore[attr-defined]
        app.add_middleware(RequestLogMiddleware)
        app.add_middleware(DrainBodyMiddleware)
        return app


@bentoml.service(
    name="fire-lookout",
    service_class=_GuardedService,
    http={"host": _DEFAULT_HOST},
    envs=[{"name": "BENTOML_DO_NOT_TRACK", "value": "true"}],
)
@bentoml.asgi_app(routes.app, name=_MOUNT_NAME)
class FireLookout:
    """Finds forest smoke and fire in an image."""

    @bentoml.on_deployment
    def check_address() -> None:  # type: ignore[misc]
        """Exit before the port is opened if a non-loopback host has no token. AuthMiddleware also enforces this."""
        command = click.get_current_context(silent=True)
        try:
            check_exposure((command and command.params.get("host")) or _DEFAULT_HOST, read_token())
            read_metrics_token()
        except LookoutError as error:
            write_status_message(f"{ERROR_PREFIX}{error}")
            raise SystemExit(1) from None

    def __init__(self) -> None:
        gc.freeze()  # otherwise each full collection scans all imported objects while requests wait
        link = os.environ.get(CHAMPION_LINK_VARIABLE)
        self.admission, self._tiled_queue = AdmissionController(), TiledQueue()
        default_directory = Path(os.environ.get("BENTOML_HOME") or Path.home() / "bentoml", "monitoring")
        self._monitoring_directory = Path(os.environ.get(MONITORING_DIRECTORY_VARIABLE) or default_directory).absolute()
        self._drift_monitor = DriftMonitor(self._monitoring_directory / DATABASE_FILE)
        self._camera_registry = build_camera_registry(
            self._drift_monitor, lambda: get_training_summary(self.model_host.model.info)
        )
        try:
            self.model_host = ModelHost(_BUNDLE_DIRECTORY, Path(link) if link else None)
        except Exception as error:
            write_status_message(f"{ERROR_PREFIX}{error}")
            if bentoml.server_context.worker_index is not None:
                os.kill(os.getppid(), signal.SIGTERM)  # otherwise BentoML restarts this worker indefinitely
            raise

    @bentoml.api(input_spec=DetectRequest)
    async def detect(self, **fields: Any) -> dict[str, Any]:
        """Detect smoke and fire. Boxes are [x1, y1, x2, y2], in pixels of the upright image."""
        job = partial(self.model_host.model.detect_image, DetectRequest(**fields), self._drift_monitor)
        return (await self.admission.run_job(job))[0]

    async def run_detection(self, detect_request: DetectRequest, http_request: Request) -> dict[str, Any]:
        """Queue `detect_request`, whose upload has been read from `http_request`, and log and return its report."""
        log_fields = http_request.scope[LOG_FIELDS_KEY]
        log_fields["camera"] = detect_request.camera
        job = partial(self.model_host.model.detect_image, detect_request, self._drift_monitor)
        if detect_request.tiled:
            report, statistics = await self._tiled_queue.run_job(job, detect_request.image, http_request.receive)
        else:
            report, statistics = await self.admission.run_job(job, http_request.client)
        log_fields |= {"model": report["model"], "detection_count": len(report["detections"])}
        features = {name: round(value, 2) for name, value in statistics._asdict().items()} if statistics else {}
        log_prediction(self._monitoring_directory, report, **log_fields, **features)
        return report

    def __metrics__(self, content: str) -> str:
        """Append the cameras' metrics to BentoML's."""
        return content + generate_latest(self._camera_registry).decode()

    @bentoml.on_shutdown
    def stop_polling(self) -> None:
        """Stop following the champion link."""
        self.model_host.stop_polling()


FireLookout.add_asgi_middleware(AuthMiddleware, public_paths=_HEALTH_PATHS | set(routes.PAGE_ASSETS))  # type: ignore[attr-defined]
