"""The files that `detect` and `enhance` read, the paths of their outputs, and the detection loop."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from fire_core.errors import LookoutError
from fire_core.inference.detector import Detector
from fire_core.logs import log_message, show_progress
from fire_core.vision.detections import CLASS_NAMES, Detections
from fire_core.vision.drawing import draw_detections
from fire_core.vision.images import IMAGE_SUFFIXES, Image, find_files, read_image
from fire_core.vision.overlay_marker import write_overlay_image
from fire_core.vision.video import VIDEO_SUFFIXES, VideoWriter, read_frames
from pipelines.cli.video_summary import VideoSummary
from pipelines.config.origins import check_output_paths
from pipelines.output import print_error, print_json, print_line

_MAX_NAME_BYTES = 255
_THREAD_COUNT = 3  # files are decoded while the network runs


def find_media(inputs: Sequence[Path], suffixes: frozenset[str]) -> dict[Path, Path]:
    """Map each media file to its path relative to the entry of `inputs` that contains it.

    Broken links are included, so that reading them reports the error. Pipes and devices would block, and are not.
    """
    files: dict[Path, Path] = {}
    for input_path in inputs:
        if not input_path.exists():
            raise LookoutError(f"{input_path}: no such file or directory")
        if not input_path.is_dir():
            files[input_path] = Path(input_path.name)
            continue
        matches = [file for file in find_files(input_path, suffixes) if file.is_file() or not file.exists()]
        if not matches:
            raise LookoutError(f"{input_path}: contains no file that ends in {', '.join(sorted(suffixes))}")
        files |= {file: file.relative_to(input_path) for file in matches}
    return files


def assign_output_paths(files: Mapping[Path, Path], output_directory: Path, inputs: Iterable[Path]) -> dict[Path, Path]:
    """Map each of `files` to a unique path under `output_directory`, numbered where names collide.

    Raises LookoutError if that would modify one of `inputs`. A new or empty `output_directory` may be inside an input
    directory, since it contains nothing to overwrite.
    """
    if output_directory.exists() and not output_directory.is_dir():
        raise LookoutError(f"{output_directory}: not a directory")
    outputs: dict[Path, Path] = {}
    used_names: set[Path] = set()
    for file, relative_path in files.items():
        names = (_build_output_name(relative_path, number) for number in itertools.count(1))
        name = next(name for name in names if name not in used_names)
        used_names.add(name)
        outputs[file] = output_directory / name
    has_files = output_directory.exists() and any(output_directory.iterdir())
    check_output_paths(output_directory, *outputs.values(), inputs=inputs if has_files else ())
    return outputs


def _build_output_name(relative_path: Path, number: int) -> Path:
    """Return `relative_path` with a writable suffix, `-number` after the first, and at most _MAX_NAME_BYTES."""
    suffix = relative_path.suffix
    if suffix.lower() not in IMAGE_SUFFIXES:
        suffix = ".mp4" if suffix.lower() in VIDEO_SUFFIXES else ".jpg"
    stem, ending = relative_path.stem, suffix if number == 1 else f"-{number}{suffix}"
    while len(os.fsencode(stem + ending)) > _MAX_NAME_BYTES:
        stem = stem[:-1]
    return relative_path.with_name(stem + ending)


@dataclass(frozen=True)
class DetectionJob:
    """Runs a detector on files, prints the detections, and writes copies to `output_paths` with the boxes drawn."""

    detector: Detector
    output_paths: Mapping[Path, Path]
    threshold: float | None
    with_masks: bool
    as_json: bool

    def process_files(self, files: Sequence[Path]) -> bool:
        """Print the detections of `files` in order, then the videos' summaries. Return whether all were readable."""
        summaries: list[VideoSummary] = []
        is_success, pool = True, ThreadPoolExecutor(_THREAD_COUNT)
        try:
            images = [file for file in files if file.suffix.lower() not in VIDEO_SUFFIXES]
            futures = {file: pool.submit(self._process_image, file) for file in images}
            for file in show_progress(files, "Files") if len(files) > 1 else files:
                try:
                    if file in futures:
                        self._print_report(futures.pop(file).result())
                    else:
                        summaries.append(VideoSummary(str(file)))
                        self._process_video(file, summaries[-1])
                except (LookoutError, OSError) as error:
                    print_error(error)
                    is_success = False
        finally:
            pool.shutdown(cancel_futures=True)
        write_line = log_message if self.as_json else print_line
        for line in (line for summary in summaries for line in summary.format_lines()):
            write_line(line)
        return is_success

    def _process_image(self, file: Path) -> dict[str, Any]:
        report = self.detector.report(file, self.threshold, self.with_masks)
        if file in self.output_paths:
            write_overlay_image(self.output_paths[file], _draw_report(read_image(file), report))
        return {"file": str(file), **report}

    def _process_video(self, file: Path, summary: VideoSummary) -> None:
        with closing(VideoWriter()) as writer:
            for index, (seconds, frame) in enumerate(show_progress(read_frames(file), f"Frames of {file.name}")):
                report = self.detector.report(frame, self.threshold, self.with_masks)
                self._print_report({"file": str(file), "frame": index, "time": round(seconds, 3), **report})
                summary.add_frame(seconds, report["detections"])
                if file in self.output_paths:
                    writer.write(self.output_paths[file], seconds, _draw_report(frame, report))
        summary.is_complete = True

    def _print_report(self, report: dict[str, Any]) -> None:
        if self.as_json:
            return print_json(report)
        source = f"{report['file']} at {report['time']:.2f} s" if "time" in report else report["file"]
        boxes = (f"{box['label']} {box['score']:.2f} {list(map(round, box['box']))}" for box in report["detections"])
        print_line(f"{source}: {', '.join(boxes) or 'nothing found'}")


def _draw_report(image: Image, report: Mapping[str, Any]) -> Image:
    masks = np.zeros((len(CLASS_NAMES), *image.shape[:2]), bool) if report.get("masks") else None
    if masks is not None:
        for name, outlines in report["masks"].items():
            polygons = [np.array(outline, np.int32) for outline in outlines]
            cv2.fillPoly(masks[CLASS_NAMES.index(name)].view(np.uint8), polygons, (1,))
    boxes, labels, scores = ([entry[key] for entry in report["detections"]] for key in ("box", "label", "score"))
    return draw_detections(image, Detections.from_arrays(boxes, list(map(CLASS_NAMES.index, labels)), scores), masks)
