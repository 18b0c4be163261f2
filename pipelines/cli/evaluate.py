"""`lookout evaluate`: score a model or another tool's detections, and print the report."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fire_core.errors import LookoutError
from fire_core.logs import log_message
from pipelines.cli.evaluate_footage import evaluate_sequences, is_timed_sequence
from pipelines.cli.options import (
    MODEL_HELP,
    AsJson,
    Classes,
    Negatives,
    Threshold,
    Tiled,
    build_source_flags,
    fetch_if_pruned,
)
from pipelines.cli.source_options import (
    Backgrounds,
    ClassMap,
    FollowLinks,
    LabelFormat,
    MaxUnusable,
    parse_reader_options,
)
from pipelines.output import format_number, print_json, print_line, print_table
from pipelines.workspace import layout

if TYPE_CHECKING:
    from fire_core.data.sample import Sample
    from fire_core.evaluation.report import Report, Slice

_SLICE_NAMES = {"small": "small targets", "dark": "dark images"}


def evaluate(
    dataset: Annotated[
        Path,
        typer.Argument(
            help="A labelled directory or archive, timed sequences, or this workspace's train, val or test."
        ),
    ],
    model: Annotated[
        str | None, typer.Option(metavar="M", callback=fetch_if_pruned, help=f"{MODEL_HELP} Default: champion.")
    ] = None,
    predictions: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH", help="Another tool's detections: COCO results, or a directory of YOLO .txt files."
        ),
    ] = None,
    annotations: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The COCO file whose ids the predictions use.")
    ] = None,
    threshold: Threshold = None,
    tiled: Tiled = False,
    save: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the curves and the worst errors.")] = None,
    classes: Classes = None,
    negatives: Negatives = False,
    footage: Annotated[bool, typer.Option("--footage", help="Score timed frames or videos by their alerts.")] = False,
    mappings: ClassMap = None,
    label_format: LabelFormat = None,
    follow_links: FollowLinks = False,
    backgrounds: Backgrounds = False,
    max_unusable: MaxUnusable = None,
    as_json: AsJson = False,
) -> None:
    """Score a model, or any other tool's detections, on a data set."""
    from fire_core.vision.detections import CLASS_NAMES

    if model is not None and predictions is not None:
        raise LookoutError("--model and --predictions: give one of them")
    if annotations is not None and predictions is None:
        raise LookoutError("--annotations: it goes with --predictions")
    if tiled and predictions is not None:
        raise LookoutError("--tiled: it goes with a model, not with --predictions")
    for file in filter(None, (predictions, annotations)):
        if not (file.is_file() or (file == predictions and file.is_dir())):
            raise LookoutError(f"{file}: no such file")
    flags = build_source_flags(classes, negatives) | parse_reader_options(
        mappings, label_format, follow_links, backgrounds, max_unusable
    )
    if footage and predictions:
        raise LookoutError("--footage: it is scored with a model, not with --predictions")
    if footage or (not (predictions or negatives) and is_timed_sequence(dataset)):
        return evaluate_sequences(dataset, model or "champion", tiled, as_json, flags, threshold, save)
    if save:
        _check_output_directory(save, [path for path in (dataset, predictions, annotations) if path and path.exists()])

    thresholds = None if threshold is None else dict.fromkeys(CLASS_NAMES, threshold)
    options = {"model": model, "predictions": predictions, "annotations": annotations, "threshold": threshold}
    command_words = ["evaluate", *(f"--{key}={value}" for key, value in options.items() if value is not None)]
    command_words += ["--tiled"] * tiled
    samples, signatures = _read_dataset(dataset, flags, command_words)
    model_fields: dict[str, Any] = {}
    if predictions:
        report = _evaluate_results(predictions, samples, annotations, dataset, flags, thresholds, command_words)
    else:
        report, model_fields = _evaluate_model(model or "champion", tiled, samples, signatures, thresholds)
    name = predictions.name if predictions else model_fields["model"]
    if as_json:
        print_json(model_fields | report.to_json())
    else:
        _print_report(report, name)
    if save:
        _save_plots(report, name, save)


def _check_output_directory(output_directory: Path, inputs: list[Path]) -> None:
    from fire_core.evaluation.plots import OUTPUT_FILE_NAMES
    from pipelines.config.origins import check_output_paths

    if output_directory.exists() and not output_directory.is_dir():
        raise LookoutError(f"{output_directory}: not a directory")
    check_output_paths(output_directory, *(output_directory / name for name in OUTPUT_FILE_NAMES), inputs=inputs)


def _save_plots(report: Report, name: str, output_directory: Path) -> None:
    from fire_core.evaluation.plots import write_plots  # matplotlib is slow to import

    write_plots(report, name, output_directory)
    log_message(f"The plots are in {output_directory}.")


def _read_dataset(
    dataset: Path, flags: dict[str, object], command_words: list[str]
) -> tuple[list[Sample], dict[str, bytes]]:
    """Return the samples and, for a directory, their image signatures by digest."""
    from fire_core.data.sample import read_samples
    from fire_core.data.split import SPLITS
    from fire_core.evaluation.datasets import load_dataset
    from pipelines.config.inputs import get_source_settings
    from pipelines.workspace.predictions import get_cache_directory

    if not dataset.exists() and str(dataset) in SPLITS and layout.get_manifest_path(str(dataset)).exists():
        return read_samples(layout.get_manifest_path(str(dataset))), {}
    name, settings = get_source_settings(dataset, flags)
    samples, signatures, problem_count = load_dataset(name, dataset, settings, get_cache_directory(), command_words)
    if problem_count:
        log_message(f"{dataset} has {problem_count:,} problems, which `lookout data check` lists.")
    return samples, signatures


def _evaluate_model(
    model: str, tiled: bool, samples: list[Sample], signatures: dict[str, bytes], thresholds: dict[str, float] | None
) -> tuple[Report, dict[str, Any]]:
    """Return the report, and the JSON fields that describe the model."""
    from fire_core.inference.bundle import Bundle
    from fire_core.inference.detector import get_default_device
    from fire_core.inference.predictions import CachedDetector
    from fire_core.inference.training_overlap import count_seen_images, read_workspace_signatures
    from pipelines.workspace.predictions import open_prediction_store

    bundle = Bundle.find(model)
    detector = CachedDetector(bundle, open_prediction_store(), tiled, get_default_device())
    signatures = read_workspace_signatures(layout.LEDGER, layout.MERGED) | signatures
    if seen_count := count_seen_images(samples, bundle, signatures):
        log_message(
            f"{bundle.info.name} trained on {seen_count:,} of these {len(samples):,} images, or on near-identical "
            "ones, so the scores are optimistic."
        )
    model_fields = {"model": bundle.info.name, "tiled": tiled, "seen_in_training": seen_count}
    return detector.evaluate_samples(samples, thresholds), model_fields


def _evaluate_results(
    predictions: Path,
    samples: list[Sample],
    annotations: Path | None,
    dataset: Path,
    flags: dict[str, object],
    thresholds: dict[str, float] | None,
    command_words: list[str],
) -> Report:
    """Return the report on another tool's detections: a COCO results file, or a directory of YOLO text files."""
    from fire_core.data.archives import open_source
    from fire_core.data.class_map import ClassNames
    from fire_core.data.discovery import SourceFiles
    from fire_core.evaluation.coco_results import read_coco_results, select_listed_samples, select_predicted_splits
    from fire_core.evaluation.matching import choose_thresholds, compute_curves
    from fire_core.evaluation.report import Report
    from fire_core.evaluation.yolo_results import read_yolo_results
    from fire_core.vision.detections import CLASS_NAMES
    from pipelines.config.inputs import get_source_settings

    if annotations:
        samples = select_listed_samples(samples, annotations)
    root = dataset if dataset.exists() else layout.SPLITS
    name, settings = get_source_settings(root, flags)
    classes = settings.classes or (None if dataset.exists() else CLASS_NAMES)  # the order of `data export`
    with open_source(root) as directory:
        files = SourceFiles(directory, settings.follow_links)
        names = ClassNames(name, files, classes, settings.class_map, settings.format_command(dataset, command_words))
        if predictions.is_dir():
            detections = read_yolo_results(predictions, samples, names)
        else:
            detections = read_coco_results(predictions, samples, annotations, names)
    if dataset.exists() and not annotations:
        indices = select_predicted_splits(samples, detections, files)
        samples, detections = [samples[index] for index in indices], [detections[index] for index in indices]
    if thresholds is None:
        log_message("The thresholds maximise F1 on these images, so the scores are optimistic; --threshold sets one.")
    return Report.from_detections(
        samples, detections, thresholds or choose_thresholds(compute_curves(samples, detections))
    )


def _print_report(report: Report, name: str) -> None:
    from fire_core.evaluation.bootstrap import MIN_INTERVAL_SCENES
    from fire_core.evaluation.report import CONFUSION_LABELS, compute_confusion_matrix

    overall, scores = report.overall, report.scores
    print_line(
        f"{name}. Images: {overall.images:,}, of which negative: {overall.negatives:,}. Scenes: {overall.scenes:,}."
    )
    print()
    if report.curves:
        _print_classes(report)
        print()
    if overall.negatives:
        print(f"Fraction of negative images with a false alarm: {_format_cell(overall, 'false_alarm_rate')}")
    else:
        print("False alarms are not measured, as every image has a box.")
    if mask_ious := [
        f"{key.partition('_')[0]} {format_number(iou)}" for key, iou in scores.items() if key.endswith("_mask_iou")
    ]:
        print(f"Mask IoU: {', '.join(mask_ious)}")
    if "fps" in scores:
        print(f"Cost: {scores['fps']:,g} FPS here, {scores['parameters']:,} parameters, {scores['gflops']:.3g} GFLOPs")

    if report.slices:
        print()
        _print_slices(report)
    print()
    rows = [
        [label, *map("{:,}".format, row)]
        for label, row in zip(CONFUSION_LABELS, compute_confusion_matrix(report.image_errors), strict=True)
    ]
    rows[-1][-1] = "-"
    print_table(["labelled \\ detected", *CONFUSION_LABELS], rows)
    print(f"\nIn brackets: 95% intervals from resampling scenes, for scores measured on {MIN_INTERVAL_SCENES} or more.")


def _print_classes(report: Report) -> None:
    def format_row(name: str, ap: str, prefix: str) -> list[str]:
        return [
            name,
            _format_cell(report.overall, f"{ap}50"),
            format_number(report.scores[f"{ap}75"]),
            format_number(report.scores[f"{ap}50_95"]),
            format_number(report.thresholds.get(name)),
            _format_cell(report.overall, f"{prefix}precision"),
            _format_cell(report.overall, f"{prefix}recall"),
        ]

    rows = [*(format_row(name, f"{name}_ap", f"{name}_") for name in report.curves), format_row("mean", "map", "")]
    print_table(["class", "AP50", "AP75", "AP50-95", "threshold", "precision", "recall"], rows)


def _print_slices(report: Report) -> None:
    columns = {"mAP50": "map50", **{f"{name} recall": f"{name}_recall" for name in report.curves}}
    columns["false alarms"] = "false_alarm_rate"
    rows = [
        [
            _SLICE_NAMES.get(name, name.replace("/", " ")),
            "-" if name == "small" else f"{subset.images:,}",
            f"{subset.boxes:,}",
            *(_format_cell(subset, key) for key in columns.values()),
        ]
        for name, subset in report.slices.items()
    ]
    print_table(["slice", "images", "boxes", *columns], rows)


def _format_cell(subset: Slice, key: str) -> str:
    return format_with_interval(subset.scores.get(key), subset.intervals.get(key))


def format_with_interval(score: float | None, interval: tuple[float, float] | None) -> str:
    """Return `score`, followed by its confidence interval if it has one."""
    return format_number(score) + (" ({:.2f}-{:.2f})".format(*interval) if interval else "")
