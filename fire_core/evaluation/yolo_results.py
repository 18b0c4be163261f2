"""Read another tool's detections from a directory with a YOLO text file per image, as `save_txt` writes it."""

from collections.abc import Sequence
from pathlib import Path

from fire_core.data.class_map import ClassNames
from fire_core.data.formats.annotation import BadLabelError
from fire_core.data.formats.yolo import create_shape, parse_lines
from fire_core.data.sample import Sample
from fire_core.documents import MAX_IMAGE_LABEL_BYTES, read_text
from fire_core.errors import LookoutError
from fire_core.evaluation.coco_results import SampleFinder
from fire_core.logs import log_message
from fire_core.vision.detections import Detections
from fire_core.vision.images import find_files


def read_yolo_results(directory: Path, samples: Sequence[Sample], names: ClassNames) -> list[Detections]:
    """Return the detections of each sample. Class ids are those of `names`, and an image with no file has none."""
    finder = SampleFinder(samples, names.files.images)
    paths: dict[int, Path] = {}
    skipped_count = 0
    for path in find_files(directory, frozenset({".txt"})):
        matches = finder.find_indices(path.relative_to(directory).as_posix(), path.parent)
        if len(matches) > 1:
            raise LookoutError(
                f"{path}: fits several images; put each file in a directory that is named as its image's"
            )
        if not matches or matches[0] is None:
            skipped_count += 1
        elif paths.setdefault(matches[0], path) != path:
            raise LookoutError(f"{paths[matches[0]]} and {path} are for one image; give the directory of one run")
    if not paths:
        raise LookoutError(f"{directory}: has no .txt file that is named for an image that is scored")
    if skipped_count:
        log_message(f"{skipped_count:,} files in {directory} are for no image that is scored, and are left out.")

    rows: list[list[tuple[str, Sequence[float], float | None]]] = [[] for _ in samples]
    for index, path in paths.items():
        try:
            for location, class_id, values, score in parse_lines(
                read_text(path, MAX_IMAGE_LABEL_BYTES), has_scores=True
            ):
                shape = create_shape(names.get_name(class_id), values, samples[index].size_wh, location)
                rows[index].append((shape.name, shape.xyxy, score))
        except BadLabelError as error:
            raise LookoutError(f"{path}: {error}") from error
    if unknown_names := {name for image_rows in rows for name, _, _ in image_rows if not names.is_known(name)}:
        raise LookoutError(f"{directory}: {names.describe_unknown(unknown_names)}")
    if any(score is None for image_rows in rows for _, _, score in image_rows):
        log_message("Detections with no score count as 1, so AP cannot rank them. Save them with save_conf=True.")
    return [_create_detections(image_rows, names) for image_rows in rows]


def _create_detections(rows: list[tuple[str, Sequence[float], float | None]], names: ClassNames) -> Detections:
    kept = [
        (xyxy, names.get_class_id(name), 1 if score is None else score)
        for name, xyxy, score in rows
        if not names.is_ignored(name)
    ]
    return Detections.from_arrays(*zip(*kept, strict=True))
