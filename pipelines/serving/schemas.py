"""The service's request and response schemas, and the parts of the OpenAPI document that FastAPI cannot infer."""

from typing import Annotated, Any

import bentoml
from fastapi import APIRouter, FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel, Field, WithJsonSchema
from starlette.responses import PlainTextResponse


class DetectRequest(bentoml.IODescriptor):
    # BentoML's client recognises a file by this type.
    image: Annotated[bytes, WithJsonSchema({"type": "file", "format": "binary"})] = Field(
        description="A JPEG, PNG, BMP, WebP or TIFF file."
    )
    camera: str | None = Field(
        None, max_length=100, pattern=r"^[^\x00-\x1f\x7f]+$", description="The camera's name, to monitor it for drift."
    )
    threshold: float | None = Field(None, ge=0, le=1, description="The lowest score, in place of the model's own.")
    masks: bool = Field(False, description="Add the outlines of the masks.")
    tiled: bool = Field(False, description="Also run the detector on tiles. Slower, and finds smaller plumes.")
    preview: bool = Field(False, description="Add the upright image, to draw the boxes on.")
    preview_side: int = Field(2560, ge=1, le=8192, description="The longest side of the preview, in pixels.")


class Detection(BaseModel):
    label: str
    score: float
    box: tuple[float, float, float, float] = Field(description="x1, y1, x2, y2, in pixels of the upright image.")


class DetectResponse(BaseModel):
    width: int
    height: int
    model: str = Field(description="The model that answered.")
    detections: list[Detection] = Field(description="Best first.")
    masks: dict[str, list[list[tuple[float, float]]]] = Field({}, description="By class: outlines to fill even-odd.")
    preview: str = Field("", description="A JPEG of at most `preview_side` px a side, as a data URL.")


class ModelCard(BaseModel):
    model: str = Field(description="Its name in a report.")
    version: int | None
    architecture: str
    demo: bool = Field(description="It was trained on generated scenes.")
    run_id: str | None = Field(description="The MLflow run that trained the detector, or else the change model.")
    data_hash: str = Field(description="The hash of the data that it was trained on.")
    classes: list[str]
    mask_classes: list[str]
    thresholds: dict[str, float]
    tile_thresholds: dict[str, float] = Field(description="The thresholds of a request with `tiled`.")
    size: int | None = Field(description="The long side of the detector's input; null without a detector.")
    parameters: int | None
    gflops: float | None
    metrics: dict[str, Any]
    problem: str | None = Field(description="Why the champion is not the model that is served.")
    max_bytes: int
    max_pixels: int


class ErrorResponse(BaseModel):
    error: str


Responses = dict[int | str, dict[str, Any]]


def _build_error_responses(descriptions: dict[int, str]) -> Responses:
    # By reference, since FastAPI would give a `model` the media type of the route's successful response.
    content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{ErrorResponse.__name__}"}}}
    return {status: {"description": description, "content": content} for status, description in descriptions.items()}


ACCESS_ERRORS = _build_error_responses(
    {
        401: "The service has a token, and the request lacks it.",
        403: "The service has no token, and the request is from another machine or site.",
    }
)
UPLOAD_ERRORS = _build_error_responses(
    {
        400: "The image is empty, damaged or has too many pixels, or a field is missing or wrong.",
        408: "The upload took too long.",
        413: "The request has too many bytes.",
        415: "The body is not multipart/form-data.",
        501: "The model has no detector, only a change model.",
        503: "The service is overloaded. Retry-After says when to try again.",
    }
)
BUNDLE_RESPONSES: Responses = {
    200: {
        "description": "A ZIP archive of the bundle's files, with an ETag.",
        "content": {"application/zip": {"schema": {"type": "string", "format": "binary"}}},
    },
    304: {"description": "If-None-Match has the current ETag."},
}
BUNDLE_RESPONSES |= _build_error_responses({503: "The model's files were deleted after it was loaded."})


def build_openapi_document(app: FastAPI, version: str) -> dict[str, Any]:
    """Return FastAPI's document for `app`, with the health and metrics routes that BentoML serves."""
    bentoml_routes = APIRouter(default_response_class=PlainTextResponse)
    for name, summary, options in (
        ("metrics", "Prometheus metrics", dict[str, Any](responses=ACCESS_ERRORS)),
        ("livez", "The process is alive", {"openapi_extra": {"security": []}}),
        ("readyz", "A model is loaded", {"openapi_extra": {"security": []}}),
    ):
        bentoml_routes.add_api_route(f"/{name}", lambda: None, operation_id=name, summary=summary, **options)
    document = get_openapi(
        title=app.title,
        version=version,
        description=app.description,
        routes=[*app.routes, *bentoml_routes.routes],
        servers=[{"url": "."}],
    )
    # admission.py parses the form itself, to enforce its limits while the body arrives.
    form_schema = DetectRequest.model_json_schema()
    form_schema["properties"]["image"]["type"] = "string"
    form_content = {"multipart/form-data": {"schema": {"$ref": f"#/components/schemas/{DetectRequest.__name__}"}}}
    document["paths"]["/detect"]["post"]["requestBody"] = {"required": True, "content": form_content}
    document["components"]["schemas"] |= {
        DetectRequest.__name__: form_schema,
        ErrorResponse.__name__: ErrorResponse.model_json_schema(),
    }
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return document | {"security": [{"token": []}, {}]}
