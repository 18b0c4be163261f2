"""A bundle as an MLflow model. MLflow stores this file as the model's code, so nothing is pickled."""

from pathlib import Path
from typing import Any

from mlflow.models import set_model
from mlflow.pyfunc import PythonModel, PythonModelContext

from fire_core.errors import LookoutError
from fire_core.inference.bundle import CHANGE, Bundle
from fire_core.inference.change import ChangeDetector, ChangeHistory
from fire_core.inference.detector import Detector
from fire_core.vision.images import decode_image, get_size_wh


class BundleModel(PythonModel):
    """Runs the bundle's detector, or its change model if it has no detector."""

    def load_context(self, context: PythonModelContext) -> None:
        """Compile the model for the CPU. Its requirements exclude torch."""
        self.bundle = Bundle.open(Path(context.artifacts["bundle"]))
        if self.bundle.info.detector:
            self.detector = Detector(self.bundle)
        else:
            self.change_detector = ChangeDetector(self.bundle.get_component_directory(CHANGE))

    def predict(self, context: PythonModelContext, model_input: list[bytes], params: Any = None) -> list:
        """Return a report for the bytes of each image file. The parameter `threshold` overrides the bundle's.

        For a change model, the images are consecutive frames of one view, `frame_interval` seconds apart.
        """
        threshold, history, reports = params["threshold"], ChangeHistory(), []
        if threshold is not None and not 0 <= threshold <= 1:
            raise LookoutError(f"threshold: {threshold:g} is not from 0 to 1")
        for index, content in enumerate(model_input):
            try:
                if self.bundle.info.detector:
                    reports.append(self.detector.report(content, threshold))
                else:
                    reports.append(self._report_change(history, index * params["frame_interval"], content, threshold))
            except LookoutError as error:
                raise LookoutError(f"image at index {index}: {str(error).removeprefix('image: ')}") from error
        return reports

    def _report_change(self, history: ChangeHistory, time: float, content: bytes, threshold: float | None) -> dict:
        image, info = decode_image(content, "image"), self.bundle.info
        if threshold is None:
            threshold = info.alert_thresholds.get(CHANGE) or info.metrics["val_change_threshold"]
        detections, (width, height) = self.change_detector.detect(history, time, image), get_size_wh(image)
        alerts = [] if detections is None else detections[detections.scores >= threshold].to_json()
        return {"width": width, "height": height, "model": info.name, "detections": alerts}


set_model(BundleModel())
