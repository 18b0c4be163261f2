"""Stored predictions: a detector runs once on an image, and thresholds, scores and comparisons read the result."""

import os
import platform
import sqlite3
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fire_core.data.sample import Sample
from fire_core.evaluation.matching import get_scene
from fire_core.evaluation.report import Report, measure_brightness
from fire_core.fingerprint import compute_digest, exclude_from_fingerprint, fingerprint_code
from fire_core.inference.bundle import VERIFIER, Bundle, DetectorSettings, ModelInfo, Provenance
from fire_core.inference.detector import Detector
from fire_core.inference.file_names import WEIGHTS_FILE
from fire_core.inference.openvino_backend import get_graph_files, resolve_precision
from fire_core.inference.worker_pool import choose_worker_count, detect_in_workers
from fire_core.logs import log_message, show_progress
from fire_core.vision.detections import CLASS_NAMES, SCORE_FLOOR, Detections
from fire_core.vision.images import read_image

TIMED_IMAGE_COUNT = 20
MAX_STORE_BYTES = 2**30  # above it, the least recently used tables are deleted
_ROWS_PER_COMMIT = 200

Row = NDArray[np.float32]


class PredictionStore:
    """Float arrays that are computed once for each image. A table is an SQLite file, named by what computes it.

    Without `directory`, rows are kept in memory only. `fallback_directories` hold tables that are only read.
    """

    def __init__(self, directory: Path | None = None, fallback_directories: Sequence[Path] = ()) -> None:
        self._directory, self._fallback_directories = directory, fallback_directories
        self._loaded: dict[str, dict[str, bytes]] = defaultdict(dict)  # by table and key

    def load_rows(
        self, table: str, samples: Sequence[Sample], compute_row: Callable[[Sample], ArrayLike], description: str
    ) -> list[Row]:
        """Return each sample's row, flattened. Rows that `table` lacks are computed under a progress bar and stored."""
        return self.load_batch(table, samples, partial(map, compute_row), description)

    def load_batch(
        self,
        table: str,
        samples: Sequence[Sample],
        compute_rows: Callable[[Sequence[Sample]], Iterable[ArrayLike]],
        description: str,
    ) -> list[Row]:
        """Like `load_rows`, but `compute_rows` is called once, with all the samples that `table` lacks."""
        rows = self._loaded[table]
        for directory in filter(None, (self._directory, *self._fallback_directories)):
            rows |= _read_table(directory / f"{table}.sqlite", {sample.digest for sample in samples} - rows.keys())
        missing = {sample.digest: sample for sample in samples if sample.digest not in rows}
        unsaved: dict[str, bytes] = {}
        computed = show_progress(compute_rows(list(missing.values())), description, len(missing)) if missing else ()
        for digest, row in zip(missing, computed, strict=True):
            rows[digest] = unsaved[digest] = np.asarray(row, np.float32).tobytes()
            if len(unsaved) == _ROWS_PER_COMMIT:
                self._save_rows(table, unsaved)
                unsaved = {}
        self._save_rows(table, unsaved)
        return [np.frombuffer(rows[sample.digest], np.float32) for sample in samples]

    def export_loaded_rows(self, directory: Path) -> None:
        """Write every row that was loaded so far to `directory`, for use as a fallback directory."""
        for table, rows in self._loaded.items():
            _write_table(directory / f"{table}.sqlite", rows)

    def _save_rows(self, table: str, rows: Mapping[str, bytes]) -> None:
        if self._directory is None:
            return
        file = self._directory / f"{table}.sqlite"
        try:
            if rows:
                _write_table(file, rows)
                _evict_old_tables(self._directory)
            elif file.exists():
                os.utime(file)
        except (OSError, sqlite3.Error) as error:  # a read-only or full disk, or a corrupt file
            log_message(f"Predictions are not stored in {file}: {error}")
            with suppress(OSError):
                file.unlink()
            self._directory = None


class CachedDetector:
    """A bundle's detector behind a PredictionStore. The model is loaded only if a result is not stored."""

    def __init__(
        self, bundle: Bundle, store: PredictionStore | None = None, tiled: bool = False, device: str = "cpu"
    ) -> None:
        self._bundle, self._store, self._tiled, self._device = bundle, store or PredictionStore(), tiled, device
        self._info = bundle.get_detector_info()

    def predict_samples(self, samples: Sequence[Sample]) -> list[Detections]:
        """Return each sample's detections down to SCORE_FLOOR, as average precision needs."""

        def detect_samples(missing: Sequence[Sample]) -> Iterable[ArrayLike]:
            files, worker_count = [sample.image for sample in missing], choose_worker_count(len(missing))
            if self._device == "cpu" and worker_count > 1:
                results = detect_in_workers(partial(Detector, self._bundle, self._tiled), files, worker_count)
            else:
                results = (self._detector(file, SCORE_FLOOR) for file in files)
            return (np.column_stack([boxes.xyxy, boxes.class_ids, boxes.scores]) for boxes in results)

        description = f"Predicting with {self._bundle.info.name}"
        rows = self._store.load_batch(f"boxes-{self._model_key}", samples, detect_samples, description)
        return [
            Detections.from_arrays(boxes[:, :4], boxes[:, 4], boxes[:, 5]) for boxes in (r.reshape(-1, 6) for r in rows)
        ]

    def measure_metrics(self, samples: Sequence[Sample]) -> dict[str, float]:
        """Return the metrics that do not depend on a threshold or on boxes: mask IoU, size and speed."""
        table = f"latency-{compute_digest(self._model_key, platform.node(), str(os.cpu_count()))}"
        latencies_ms = self._store.load_rows(
            table, samples[:TIMED_IMAGE_COUNT], lambda sample: measure_latency_ms(self._detector, [sample]), "Timing"
        )
        fps = round(1000 / float(np.median(latencies_ms)), 1)
        costs = {"parameters": self._info.parameters, "gflops": self._info.gflops, "fps": fps}
        return self._measure_mask_iou(samples) | costs

    def evaluate_samples(self, samples: Sequence[Sample], thresholds: Mapping[str, float] | None = None) -> Report:
        """Return the report on `samples`, at `thresholds` or else at the bundle's."""
        predictions, brightness = self.predict_samples(samples), load_brightness(self._store, samples)
        thresholds = thresholds or self._info.get_thresholds(self._tiled)
        report = Report.from_detections(samples, predictions, thresholds, brightness)
        return replace(report, scores=report.scores | self.measure_metrics(samples))

    @cached_property
    def _detector(self) -> Detector:
        return Detector(self._bundle, self._tiled, self._device)

    @cached_property
    def _model_key(self) -> str:
        """The digest of everything but the image that decides a prediction. Version and thresholds do not."""
        precision = resolve_precision(self._info.precision)
        is_cpu = self._device == "cpu"
        files = get_graph_files(precision[0]) if is_cpu else (WEIGHTS_FILE,)
        if verifier := self._bundle.info.components.get(VERIFIER):
            files += tuple(verifier.files)
        return compute_digest(
            *((self._bundle.directory / name).read_bytes() for name in files),
            repr((precision if is_cpu else self._device, self._tiled)),
            self._info.model_dump_json(include=set(DetectorSettings.model_fields)),
            fingerprint_code("fire_core.inference.detector:Detector"),
            "" if is_cpu else _fingerprint_torch_backend(),
        )

    def _measure_mask_iou(self, samples: Sequence[Sample]) -> dict[str, float]:
        """Return the IoU over all pixels, for the classes that have masks both in `samples` and in training."""

        def count_pixels(sample: Sample) -> ArrayLike:
            assert sample.mask is not None
            counts, planes = np.zeros((len(CLASS_NAMES), 2)), sample.mask.decode_planes()
            for name, predicted in self._detector.masks(sample.image).items():
                if (class_id := CLASS_NAMES.index(name)) in sample.mask.classes:
                    counts[class_id] = (predicted & planes[class_id]).sum(), (predicted | planes[class_id]).sum()
            return counts

        masked = [  # the counts depend on the label too, so it is part of the key
            replace(sample, digest=compute_digest(sample.digest, sample.mask.png, bytes(sample.mask.classes)))
            for sample in samples
            if sample.mask and not set(sample.mask.classes).isdisjoint(self._info.mask_classes)
        ]
        rows = self._store.load_rows(f"masks-{self._model_key}", masked, count_pixels, "Predicting masks")
        totals = zip(CLASS_NAMES, np.reshape(rows, (-1, len(CLASS_NAMES), 2)).sum(0, np.float64), strict=True)
        return {f"{name}_mask_iou": float(intersection / union) for name, (intersection, union) in totals if union}


def load_brightness(store: PredictionStore, samples: Sequence[Sample]) -> list[float]:
    """Return each sample's brightness, which a report needs for its slice of dark images."""
    table = f"brightness-{fingerprint_code('fire_core.evaluation.report:measure_brightness')}"
    return [float(row[0]) for row in store.load_rows(table, samples, measure_brightness, "Measuring brightness")]


def select_unseen_samples(samples: Sequence[Sample], *models: Provenance | ModelInfo) -> list[Sample]:
    """Return the samples of the scenes that none of `models` trained on."""
    digests = {digest for model in models for digest in model.trained_on}
    scenes = {get_scene(sample) for sample in samples if sample.digest in digests}
    return [sample for sample in samples if get_scene(sample) not in scenes]


def measure_latency_ms(detector: Detector, samples: Sequence[Sample]) -> float:
    """Return the median time from decoded array to boxes, over the first TIMED_IMAGE_COUNT samples."""
    seconds = []
    for sample in samples[:TIMED_IMAGE_COUNT]:
        image = read_image(sample.image)
        detector(image)  # warm-up: the first frame of a size compiles the graph
        start_time = time.perf_counter()
        detector(image)
        seconds.append(time.perf_counter() - start_time)
    return 1000 * statistics.median(seconds)


@exclude_from_fingerprint  # the stages predict on the CPU
def _fingerprint_torch_backend() -> str:
    return fingerprint_code("fire_core.inference.torch_backend:TorchBackend")


def _read_table(file: Path, keys: set[str]) -> dict[str, bytes]:
    """Return the rows of `keys` that `file` holds. A missing or corrupt file holds none."""
    with (
        suppress(sqlite3.DatabaseError),
        closing(sqlite3.connect(f"{file.absolute().as_uri()}?mode=ro", timeout=60, uri=True)) as database,
    ):
        return dict(row for key in keys for row in database.execute("SELECT * FROM rows WHERE key = ?", (key,)))
    return {}


def _write_table(file: Path, rows: Mapping[str, bytes]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(file, timeout=60)) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS rows (key TEXT PRIMARY KEY, value BLOB)")
        database.executemany("INSERT OR REPLACE INTO rows VALUES (?, ?)", sorted(rows.items()))


def _evict_old_tables(directory: Path) -> None:
    total_bytes = 0
    for file in sorted(directory.glob("*.sqlite"), key=os.path.getmtime, reverse=True):
        if total_bytes > MAX_STORE_BYTES:
            file.unlink()
        else:
            total_bytes += file.stat().st_size
