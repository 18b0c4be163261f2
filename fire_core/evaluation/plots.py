"""Precision-recall curves, the confusion matrix, and sheets of detections and of the worst errors."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from fire_core.evaluation.bootstrap import RECALL_POINTS
from fire_core.evaluation.matching import PrecisionRecallCurve
from fire_core.evaluation.report import (
    CONFUSION_LABELS,
    ImageErrors,
    Report,
    compute_confusion_matrix,
    select_worst_false_negatives,
    select_worst_false_positives,
)
from fire_core.vision.detections import CLASS_NAMES
from fire_core.vision.drawing import (
    CLASS_COLOURS_BGR,
    add_caption,
    build_contact_sheet,
    draw_detections,
    draw_thumbnail,
)
from fire_core.vision.images import Image, read_image, resize_long_side, write_image

OUTPUT_FILE_NAMES = (
    "pr_curve.png",
    "pr_curve.csv",
    "confusion.png",
    "misses.jpg",
    "false_alarms.jpg",
    "detections.jpg",
)
EXAMPLE_IMAGE_COUNT, ERROR_IMAGE_COUNT = 15, 12
_ERROR_IMAGE_SIZE, _CAPTION_LENGTH = 320, 46
_BLACK, _WHITE = (0, 0, 0), (255, 255, 255)


def write_plots(report: Report, title: str, directory: Path) -> None:
    """Write the files of OUTPUT_FILE_NAMES to `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    _write_curves(report.curves, report.thresholds, title, directory / "pr_curve.png")
    _write_confusion(compute_confusion_matrix(report.image_errors), title, directory / "confusion.png")
    for name, heading, select_worst in (
        ("misses", "Worst misses", select_worst_false_negatives),
        ("false_alarms", "Worst false alarms", select_worst_false_positives),
    ):
        write_image(
            directory / f"{name}.jpg", _build_error_sheet(select_worst(report.image_errors, ERROR_IMAGE_COUNT), heading)
        )

    thumbnails = []
    for index in np.unique(np.linspace(0, len(report.image_errors) - 1, EXAMPLE_IMAGE_COUNT).astype(int)):
        sample, detections, *_ = report.image_errors[index]
        image = read_image(sample.image)
        thumbnails.append(add_caption(draw_thumbnail(image, sample.ground_truth, 256, show_scores=False), "labels"))
        thumbnails.append(add_caption(draw_thumbnail(image, detections, 256), title))
    write_image(directory / "detections.jpg", build_contact_sheet(thumbnails, columns=6))


def _write_curves(
    curves: Mapping[str, PrecisionRecallCurve], thresholds: Mapping[str, float], title: str, file: Path
) -> None:
    figure = Figure(figsize=(5.5, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    axes.set_title(f"{title}, IoU 0.5", parse_math=False)
    rows = []
    for name, curve in curves.items():
        envelope = np.maximum.accumulate(np.append(curve.precision, 0)[::-1])[::-1]
        precision = envelope[np.searchsorted(curve.recall, RECALL_POINTS)]
        rows += [
            (name, round(recall, 2), round(value, 4)) for recall, value in zip(RECALL_POINTS, precision, strict=True)
        ]
        colour = np.array(CLASS_COLOURS_BGR[CLASS_NAMES.index(name)][::-1]) / 255
        axes.plot(RECALL_POINTS, precision, color=colour, label=name)
        axes.plot(
            *curve.get_precision_recall(thresholds[name])[::-1],
            "o",
            color=colour,
            label=f"at threshold {thresholds[name]:.2f}",
        )
    if rows:
        axes.legend(loc="lower left")
    figure.savefig(file, dpi=110)
    with file.with_suffix(".csv").open("w", newline="", encoding="utf-8") as table:
        csv.writer(table).writerows([("label", "recall", "precision"), *rows])


def _write_confusion(counts: NDArray[np.int64], title: str, file: Path) -> None:
    figure = Figure(figsize=(5, 4.5), layout="constrained")
    axes = figure.subplots()
    fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="detected as", ylabel="labelled as")
    axes.set_title(f"{title}\nboxes at IoU 0.5, and their fraction of the row", fontsize=10, parse_math=False)
    axes.set_xticks(range(len(CONFUSION_LABELS)), CONFUSION_LABELS)
    axes.set_yticks(range(len(CONFUSION_LABELS)), CONFUSION_LABELS)
    for (row, column), fraction in list(np.ndenumerate(fractions))[:-1]:  # background is not counted in boxes
        text = f"{counts[row, column]:,}\n{fraction:.0%}"
        axes.text(column, row, text, ha="center", va="center", color="white" if fraction > 0.55 else "black")
    figure.savefig(file, dpi=110)


def _build_error_sheet(images: Sequence[ImageErrors], heading: str) -> Image:
    if not images:
        return add_caption(np.zeros((0, _ERROR_IMAGE_SIZE, 3), np.uint8), f"{heading}: there are none.")
    sheet = build_contact_sheet([_draw_errors(image) for image in images])
    return add_caption(
        add_caption(sheet, f"{heading} of each source, one for a scene."), "Labels are white, detections in colour."
    )


def _draw_errors(image: ImageErrors) -> Image:
    sample = image.sample
    canvas = resize_long_side(read_image(sample.image), _ERROR_IMAGE_SIZE)
    height, width = canvas.shape[:2]
    ground_truth = sample.ground_truth.rescale_boxes(sample.size_wh, (width - 1, height - 1))
    for (left, top, right, bottom), class_id in zip(
        ground_truth.xyxy.round().astype(int), ground_truth.class_ids, strict=True
    ):
        cv2.rectangle(canvas, (left - 1, top - 1), (right + 1, bottom + 1), _BLACK)  # contrast on light areas
        cv2.rectangle(canvas, (left, top), (right, bottom), _WHITE)
        (text_width, _), _ = cv2.getTextSize(CLASS_NAMES[class_id], cv2.FONT_HERSHEY_SIMPLEX, 0.35, 1)
        x, y = min(left, width - text_width), min(bottom, height - 12)
        cv2.rectangle(canvas, (x, y), (x + text_width, y + 11), _WHITE, cv2.FILLED)
        cv2.putText(canvas, CLASS_NAMES[class_id], (x, y + 9), cv2.FONT_HERSHEY_SIMPLEX, 0.35, _BLACK, 1, cv2.LINE_AA)
    canvas = draw_detections(canvas, image.detections.rescale_boxes(sample.size_wh, (width, height)))
    padding = _ERROR_IMAGE_SIZE - width
    canvas = np.pad(canvas, ((0, 0), (padding // 2, padding - padding // 2), (0, 0)), constant_values=32)
    name = sample.name.encode("ascii", "replace").decode()  # the font is ASCII only
    return add_caption(
        canvas, name if len(name) <= _CAPTION_LENGTH else f"{name[:12]}...{name[15 - _CAPTION_LENGTH :]}"
    )
