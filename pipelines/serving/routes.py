"""The FastAPI routes. BentoML adds those for health, metrics and its client's schema."""

import asyncio
import logging
from typing import Any

from bentoml import get_current_service, server_context
from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from fire_core.errors import LookoutError
from fire_core.vision.images import MAX_PIXELS
from pipelines.serving.admission import IMAGE_FIELD, MAX_UPLOAD_BYTES, read_detect_request
from pipelines.serving.bundle_archive import get_bundle_archive
from pipelines.serving.middleware import is_page_request
from pipelines.serving.monitoring import LOG_FIELDS_KEY
from pipelines.serving.pages import PAGE_DIRECTORY, build_file_response, list_assets
from pipelines.serving.provenance import get_run_id
from pipelines.serving.schemas import (
    ACCESS_ERRORS,
    BUNDLE_RESPONSES,
    UPLOAD_ERRORS,
    DetectResponse,
    ModelCard,
    build_openapi_document,
)

PAGE_ASSETS = list_assets(PAGE_DIRECTORY)


app = FastAPI(
    title="Fire Lookout",
    description="Finds forest smoke and fire in an image.",
    openapi_url=None,  # this also disables the documentation pages, which load scripts from other sites
    telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
)


@app.exception_handler(HTTPException)
async def build_error_response(request: Request, error: Any) -> JSONResponse:
    """Return an HTTPException as the documented JSON error."""
    request.scope[LOG_FIELDS_KEY]["error"] = error.detail
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)


@app.post(
    "/detect",
    operation_id="detect",
    summary="Finds smoke and fire",
    response_model=DetectResponse,
    responses=ACCESS_ERRORS | UPLOAD_ERRORS,
)
async def _detect_image(request: Request) -> Response:
    service = get_current_service()
    try:
        with service.admission.admit_upload() as reserve_bytes:
            detect_request = await read_detect_request(request, reserve_bytes)
            return JSONResponse(await service.run_detection(detect_request, request))
    except LookoutError as error:
        return await build_error_response(request, HTTPException(400, str(error)))
    except ClientDisconnect:
        return Response(status_code=499)  # recorded in the metrics; the client has disconnected
    except HTTPException as error:
        return await build_error_response(request, error)
    except Exception:
        logging.getLogger("bentoml").exception("request %s failed", request.scope[LOG_FIELDS_KEY]["request_id"])
        return JSONResponse({"error": "the service failed on this image; see its log"}, 500)


@app.get(
    "/model", operation_id="model", summary="The model being served", response_model=ModelCard, responses=ACCESS_ERRORS
)
@app.head("/model", include_in_schema=False)
async def _get_model_card() -> JSONResponse:
    model_host = get_current_service().model_host
    info = model_host.model.info
    detector_fields = info.detector.model_dump() if info.detector else {}
    card = ModelCard(
        **{name: detector_fields.get(name) for name in ("size", "parameters", "gflops")},
        **info.model_dump(include={"version", "demo", "classes", "metrics", "data_hash"}),
        model=info.name,
        run_id=get_run_id(info),
        architecture=info.architecture,
        thresholds=detector_fields.get("thresholds", {}),
        tile_thresholds=info.detector.get_thresholds(tiled=True) if info.detector else {},
        mask_classes=[info.classes[index] for index in detector_fields.get("mask_classes", [])],
        problem=model_host.load_error,
        max_bytes=MAX_UPLOAD_BYTES,
        max_pixels=MAX_PIXELS,
    )
    return JSONResponse(card.model_dump(mode="json"))


@app.get(
    "/model/bundle",
    operation_id="bundle",
    summary="The bundle of the model being served",
    response_class=Response,
    responses=ACCESS_ERRORS | BUNDLE_RESPONSES,
)
async def _get_bundle(request: Request) -> Response:
    model = get_current_service().model_host.model
    try:
        content, etag = await asyncio.to_thread(get_bundle_archive, model.directory)
    except OSError:
        raise HTTPException(503, f"the files of {model.info.name} were deleted or cannot be read") from None
    headers = {"ETag": etag, "Cache-Control": "private, no-cache"}
    if etag in request.headers.get("if-none-match", ""):  # also in a list, or made weak by a proxy
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type="application/zip")


@app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
async def _get_index(request: Request) -> Response:
    """Return the page or a JSON summary. This replaces BentoML's page, which loads scripts from other sites."""
    if is_page_request(request.scope):
        return build_file_response(PAGE_DIRECTORY / "index.html")
    summary = {
        "model": get_current_service().model_host.model.info.name,
        "usage": f"POST an image to /detect as the multipart field '{IMAGE_FIELD}'",
        "max_bytes": MAX_UPLOAD_BYTES,
        "max_pixels": MAX_PIXELS,
        "openapi": "/docs.json",
    }
    return JSONResponse(summary, headers={"Vary": "Accept"})


async def _get_asset(request: Request) -> Response:
    return build_file_response(PAGE_ASSETS[request.scope["path"]])


async def _get_openapi_document(request: Request) -> JSONResponse:
    return JSONResponse(build_openapi_document(app, server_context.bento_version or "unbuilt"))


app.add_route("/docs.json", _get_openapi_document)
for asset_path in PAGE_ASSETS:
    app.add_route(asset_path, _get_asset)
