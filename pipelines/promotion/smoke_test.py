"""The smoke test that a bento must pass before its model becomes the champion."""

import tempfile
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from fire_core.data.sample import read_samples
from fire_core.data.synthetic import generate_demo_scene
from fire_core.errors import LookoutError
from fire_core.inference.bundle import Bundle
from fire_core.inference.detector import Detector
from fire_core.logs import log_message
from fire_core.vision.images import write_image
from pipelines.serving.bento import start_bento
from pipelines.workspace import layout
from pipelines.workspace.processes import find_free_port

_MAX_IMAGES = 8
_TIMEOUT_SECONDS = 120


def smoke_test_bento(tag: str, bundle: Bundle) -> None:
    """Start the bento, and require that its response for a test image equals that of `bundle` in this process."""
    log_message(f"Trying the bento {tag}")
    with start_bento(tag, find_free_port()) as server:
        if not bundle.info.detector:  # the service has no route for a change model, so it only has to start
            return server.wait_until_ready()
        detector = Detector(bundle)
        reports = ((image, detector.report(image)) for image in _read_test_images() or [_generate_image()])
        image, expected = max(reports, key=lambda pair: len(pair[1]["detections"]))  # the most informative
        server.wait_until_ready()
        try:
            response = httpx.post(f"{server.url}/detect", files={"image": image}, timeout=_TIMEOUT_SECONDS)
            failure = (
                None
                if is_same_report(response.raise_for_status().json(), expected)
                else "its boxes are not the model's"
            )
        except (httpx.HTTPError, ValueError) as error:
            failure = str(error).partition("\n")[0] or type(error).__name__
    if failure:
        raise LookoutError(f"the bento {tag} failed its check, so the champion stays: {failure}; see {server.log}")


def is_same_report(served: dict[str, Any], expected: dict[str, Any]) -> bool:
    """Return whether both reports agree up to the last printed digit, which depends on the number of threads."""

    def get_exact_fields(report: dict[str, Any]) -> list[Any]:
        labels = [detection["label"] for detection in report.get("detections", ())]
        return [report.get("width"), report.get("height"), report.get("model"), labels]

    return get_exact_fields(served) == get_exact_fields(expected) and all(
        abs(actual["score"] - reference["score"]) <= 0.011
        and np.allclose(actual["box"], reference["box"], rtol=0, atol=0.5)
        for actual, reference in zip(served["detections"], expected["detections"], strict=True)
    )


def _read_test_images() -> list[bytes]:
    """Return a few labelled test images, or none while another process is rewriting the split."""
    try:
        labelled = [sample for sample in read_samples(layout.get_manifest_path("test")) if len(sample.ground_truth)]
        return [sample.image.read_bytes() for sample in labelled[:_MAX_IMAGES]]
    except OSError, ValueError:
        return []


def _generate_image() -> bytes:
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "scene.png")
        write_image(file, generate_demo_scene(np.random.default_rng(0))[0])
        return file.read_bytes()
