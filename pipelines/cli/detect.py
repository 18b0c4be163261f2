"""`lookout detect` and `lookout enhance`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from fire_core.errors import LookoutError
from pipelines.cli.options import MODEL_OR_URL_HELP, AsJson, Threshold, Tiled, fetch_if_pruned
from pipelines.output import print_error


def detect_files(
    inputs: Annotated[list[Path], typer.Argument(metavar="INPUT...", help="Images, videos and directories of them.")],
    model: Annotated[str, typer.Option(metavar="M", callback=fetch_if_pruned, help=MODEL_OR_URL_HELP)] = "champion",
    save: Annotated[Path | None, typer.Option(metavar="DIR", help="Write copies with the boxes drawn.")] = None,
    threshold: Threshold = None,
    masks: Annotated[bool, typer.Option("--masks", help="Also outline the smoke, if the model has masks.")] = False,
    tiled: Tiled = False,
    as_json: AsJson = False,
) -> None:
    """Find smoke and fire. An unreadable file is reported, the others are processed, and the command fails."""
    from fire_core.inference.detector import Detector
    from fire_core.logs import log_message
    from fire_core.vision.images import IMAGE_SUFFIXES
    from fire_core.vision.video import VIDEO_SUFFIXES
    from pipelines.cli.detection_job import DetectionJob, assign_output_paths, find_media

    files = find_media(inputs, IMAGE_SUFFIXES | VIDEO_SUFFIXES)
    outputs = assign_output_paths(files, save, inputs) if save else {}
    if "://" in model:
        from pipelines.serving.model_sync import fetch_model  # its imports would slow every other start

        model = fetch_model(model)
    detector = Detector.load(model, tiled)
    log_message(f"Model: {detector.name}")
    if masks and not detector.info.mask_classes:
        log_message("It gives no masks: that needs an mtl-fsfdet trained on masks. `lookout compare` lists versions.")
    if not DetectionJob(detector, outputs, threshold, masks, as_json).process_files(list(files)):
        raise typer.Exit(1)


def enhance_files(
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="An image, or a directory of them.")],
    output: Annotated[Path, typer.Argument(metavar="OUTPUT", help="An image, or a directory.")],
    policy: Annotated[Literal["always", "when_dark"], typer.Option()] = "always",
) -> None:
    """Apply BF-MSR alone. An unreadable file is reported, the others are processed, and the command fails."""
    from fire_core.logs import log_message, show_progress
    from fire_core.vision.images import IMAGE_SUFFIXES, read_image, write_image
    from fire_core.vision.retinex import enhance_image
    from pipelines.cli.detection_job import assign_output_paths, find_media
    from pipelines.config.origins import check_output_paths

    files = find_media([source], IMAGE_SUFFIXES)
    if source.is_dir() or output.is_dir():
        outputs = assign_output_paths(files, output, [source])
    else:
        outputs = {source: output}
        check_output_paths(output, inputs=[source])
    failure_count = 0
    for file, target in show_progress(outputs.items(), "Enhancing", len(outputs)):
        try:
            write_image(target, enhance_image(read_image(file), policy))
        except LookoutError as error:
            print_error(error)
            failure_count += 1
    if failure_count < len(outputs):
        log_message(f"Wrote {output}")
    if failure_count:
        raise typer.Exit(1)
