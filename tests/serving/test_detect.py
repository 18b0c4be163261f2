"""POST /detect: valid images, invalid images and overload."""

import asyncio
import base64
import io
import json
import select
import socket
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPResponse

import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.exceptions import HTTPException

from pipelines.serving import admission
from pipelines.serving.admission import MAX_UPLOAD_BYTES
from pipelines.serving.schemas import DetectResponse
from tests.serving.fake_model import SCENE_BOXES, WHITE, draw_scene, encode_image, encode_rotated_image

IMAGE = encode_image(draw_scene(), "JPEG", quality=95)
PART_HEADER = b'--b\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'
MULTIPART = {"content-type": "multipart/form-data; boundary=b"}


def get_boxes(response):
    return [(detection["label"], detection["box"]) for detection in response.json()["detections"]]


def test_response_has_documented_keys_for_any_file_name(service):
    response = service.client.post("/detect", files={"image": ("é" * 300, IMAGE)}, data={"camera": "north"})
    assert list(response.json()) == ["width", "height", "model", "detections"]
    assert response.json()["model"] == "fake v1" and get_boxes(response) == SCENE_BOXES


def test_the_threshold_comes_from_the_form_or_the_query(service):
    assert get_boxes(service.detect(IMAGE, threshold=0.8)) == SCENE_BOXES[:2]
    assert get_boxes(service.client.post("/detect?threshold=0.8", files={"image": IMAGE})) == SCENE_BOXES[:2]
    assert get_boxes(service.detect(IMAGE, threshold="")) == SCENE_BOXES
    assert len(get_boxes(service.detect(IMAGE, threshold=0))) > len(SCENE_BOXES)


def test_masks_and_the_preview_are_upright(service):
    report = service.detect(encode_rotated_image(draw_scene()), masks="true", preview="1").json()
    assert DetectResponse.model_validate(report).masks.keys() == {"smoke"}
    corners = sorted((min(x for x, _ in points), min(y for _, y in points)) for points in report["masks"]["smoke"])
    assert corners == [pytest.approx((77, 77), abs=6), pytest.approx((397, 13), abs=6)]
    preview = PIL.Image.open(io.BytesIO(base64.b64decode(report["preview"].partition(",")[2])))
    assert preview.size == (512, 384) and min(preview.getpixel((96, 96))) > 240


def test_tiles_find_what_is_too_small_for_the_whole_frame(service):
    image = PIL.Image.new("RGB", (1024, 768))
    image.paste(WHITE, (602, 402, 609, 409))
    assert get_boxes(service.detect(encode_image(image))) == []
    detection = get_boxes(service.detect(encode_image(image), tiled="true"))
    assert any(x1 < 605 < x2 and y1 < 405 < y2 for _, (x1, y1, x2, y2) in detection)


@pytest.mark.parametrize("option", [{"threshold": v} for v in ("1.5", "-1", "nan", "high")] + [{"masks": "maybe"}])
def test_invalid_option_error_names_it(service, option):
    response = service.detect(IMAGE, **option)
    assert response.status_code == 400 and response.json()["error"].startswith(next(iter(option)))


def test_invalid_images_return_400_and_do_not_affect_other_requests(service):
    invalid_images = {
        b"": "not a readable",
        b"not an image": "not a readable",
        IMAGE[: len(IMAGE) // 2]: "cut short",
        encode_image(PIL.Image.new("1", (9000, 9000))): "megapixels",
    }
    images = [image for invalid_image in invalid_images for image in (IMAGE, invalid_image)] * 16
    with ThreadPoolExecutor(32) as clients:
        for image, response in zip(images, clients.map(service.detect, images), strict=True):
            if image in invalid_images:
                assert response.status_code == 400 and invalid_images[image] in response.json()["error"]
            else:
                assert get_boxes(response) == SCENE_BOXES


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from(["JPEG", "PNG", "BMP", "WEBP", "TIFF"]), st.integers(0, 400), st.binary(min_size=1, max_size=4))
def test_corrupt_upload_never_returns_500(service, image_format, offset, corruption):
    body = PART_HEADER + encode_image(draw_scene(48, 36), image_format) + b"\r\n--b--\r\n"
    response = service.client.post(
        "/detect", content=body[:offset] + corruption + body[offset + len(corruption) :], headers=MULTIPART
    )
    assert {200: "detections", 400: "error"}[response.status_code] in response.json()


def test_a_url_or_a_path_is_never_read(service, tmp_path):
    (tmp_path / "a.jpg").write_bytes(IMAGE)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for location in (f"http://127.0.0.1:{listener.getsockname()[1]}/a.jpg", str(tmp_path / "a.jpg")):
            as_text, as_json = (
                service.detect((None, location)),
                service.client.post("/detect", json={"image": location}),
            )
            assert (as_text.status_code, as_json.status_code) == (400, 415)
            assert "never read" in as_text.json()["error"]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_byte_limit_applies_without_content_length(service):
    response = service.client.post("/detect", content=iter([PART_HEADER, bytes(MAX_UPLOAD_BYTES)]), headers=MULTIPART)
    assert response.status_code == 413 and "32 MiB" in response.json()["error"]


def test_client_without_keep_alive_receives_413_body(service):
    request = urllib.request.Request(f"{service.url}/detect", PART_HEADER + bytes(MAX_UPLOAD_BYTES), MULTIPART)
    with pytest.raises(urllib.error.HTTPError) as raised:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120)
    assert raised.value.code == 413 and "32 MiB" in json.load(raised.value)["error"]


def test_uploads_past_the_memory_limit_get_503_until_they_end(service):
    head = "POST /detect HTTP/1.1\r\nHost: localhost\r\nContent-Type: multipart/form-data; boundary=b\r\n"
    unfinished = (
        f"{head}Content-Length: {MAX_UPLOAD_BYTES}\r\n\r\n".encode() + PART_HEADER + bytes(MAX_UPLOAD_BYTES - 200)
    )
    with ExitStack() as stack:
        address, max_upload_count = (
            ("127.0.0.1", service.client.base_url.port),
            admission.MAX_HELD_BYTES // MAX_UPLOAD_BYTES,
        )
        uploads = [stack.enter_context(socket.create_connection(address)) for _ in range(max_upload_count + 1)]
        for upload in uploads:
            upload.sendall(unfinished)
        response = HTTPResponse(select.select(uploads, [], [], 120)[0][0])
        response.begin()
        assert (response.status, response.headers["retry-after"]) == (503, "1")
        assert "overloaded" in json.load(response)["error"] and service.is_ready()
    service.wait_until(lambda: service.detect(bytes(MAX_UPLOAD_BYTES - 1000)).status_code == 400)


@pytest.mark.parametrize(
    ("job_count", "max_wait_seconds"), [(admission.MAX_PENDING_JOBS, 1000), (admission.THREAD_COUNT + 1, 0)]
)
def test_full_or_stalled_queue_returns_503(monkeypatch, job_count, max_wait_seconds):
    monkeypatch.setattr(admission, "MAX_WAIT_SECONDS", max_wait_seconds)

    async def run_overload():
        controller, release = admission.AdmissionController(), threading.Event()
        jobs = [asyncio.create_task(controller.run_job(release.wait)) for _ in range(job_count)]
        await asyncio.sleep(0.01)
        try:
            with pytest.raises(HTTPException, match="503"), controller.admit_upload():
                pass
        finally:
            release.set()
        return [*await asyncio.gather(*jobs), await controller.run_job(release.wait)]

    assert asyncio.run(run_overload()) == [True] * (job_count + 1)
