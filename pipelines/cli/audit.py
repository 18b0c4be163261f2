"""`lookout data audit` and `lookout data correct`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fire_core.errors import LookoutError
from fire_core.logs import log_message
from pipelines.cli.options import AsJson
from pipelines.output import print_json, print_line
from pipelines.workspace import layout

if TYPE_CHECKING:
    from fire_core.data.corrections import ClassLabels, Correction

AUDIT_PAGE = layout.STORE / "audit.html"
_PRINTED_FINDING_COUNT = 20

Boxes = Annotated[
    list[str] | None,
    typer.Option(
        metavar="LEFT,TOP,RIGHT,BOTTOM",
        help="Replace this class's labels. Repeat it for each box, in pixels; or give `none` or `unlabelled`.",
    ),
]


def audit_data(
    source: Annotated[str | None, typer.Option(metavar="NAME", help="List only the images of this source.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the labels that are probably wrong, worst first, and write a page of their images."""
    from fire_core.data.ledger import SPLITS
    from fire_core.data.sample import read_samples
    from pipelines.config.transaction import ConfigChanges, configure_workspace
    from pipelines.workspace.dvc_repo import reproduce_splits
    from pipelines.workspace.files import read_json

    require_data()
    with configure_workspace(ConfigChanges()) as params:
        if params.is_demo:
            raise LookoutError("there is no source to audit; add one with `lookout data add PATH`")
        if source is not None and source not in params.sources:
            raise LookoutError(f"--source {source}: not one of {', '.join(params.sources)}")
        reproduce_splits()
        from fire_core.audit.findings import audit_samples  # imports torch
        from fire_core.audit.page import write_audit_page

        samples = [sample for split in SPLITS for sample in read_samples(layout.get_manifest_path(split))]
        duplicates = read_json(layout.MERGED / "duplicates.json")
        reviewed = {f"{name}/{path}" for name, settings in params.sources.items() for path in settings.corrections}
        findings = [
            finding
            for finding in audit_samples(samples, layout.CACHE / "audit")
            if reviewed.isdisjoint([finding.sample.name, *duplicates.get(finding.sample.name, ())])
            and source in (None, finding.sample.source)
        ]
        write_audit_page(findings, AUDIT_PAGE)
    image_count = sum(source in (None, sample.source) for sample in samples)
    summary = f"{len(findings):,} of {image_count:,} images may have a wrong label. Review them in {AUDIT_PAGE}."
    if as_json:
        log_message(summary)
        return print_json([finding.to_json() for finding in findings])
    for finding in findings[:_PRINTED_FINDING_COUNT]:
        print_line(f"{finding.score:.3f}  {finding.sample.name}: {finding.reason}")
    print_line(summary)


def correct_data(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="SOURCE/path, as the audit lists it.")],
    smoke: Boxes = None,
    fire: Boxes = None,
    exclude: Annotated[bool, typer.Option("--exclude", help="Leave the image out of every split.")] = False,
    keep: Annotated[bool, typer.Option("--keep", help="The labels are right; the audit stops listing it.")] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Use the source's labels again.")] = False,
) -> None:
    """Exclude or relabel images. The correction is saved in params.yaml, and the source is not changed."""
    from fire_core.data.corrections import correct_sample
    from fire_core.data.merge import read_merged
    from pipelines.config.params import Params, load_params, save_params, validate_settings
    from pipelines.workspace.lifecycle import lock_workspace

    labels = {name: _parse_boxes(name, values) for name, values in (("smoke", smoke), ("fire", fire)) if values}
    if bool(labels) + exclude + keep + undo != 1:
        raise LookoutError("give exactly one of --exclude, --keep, --undo, and labels (--smoke, --fire or both)")
    require_data()
    with lock_workspace():
        params, samples = load_params(), {}
        if (layout.MERGED / "samples.jsonl").exists():
            merged = read_merged(layout.MERGED)
            samples = {name: s for s in merged.samples for name in (s.name, *merged.duplicates.get(s.name, ()))}
        tree = params.model_dump(mode="json")
        for file in files:
            source, _, path = file.partition("/")
            if source not in params.sources:
                raise LookoutError(f"{file}: must be SOURCE/path, where SOURCE is one of {', '.join(params.sources)}")
            corrections: dict[str, Correction] = tree["sources"][source]["corrections"]
            previous = corrections.pop(path, None)
            if previous is None and undo:
                raise LookoutError(f"{file}: has no correction to undo")
            if previous is None and file not in samples:
                raise LookoutError(f"{file}: not a still image of the data that the last run or audit merged")
            # Correcting one class, or confirming the result, retains the boxes of an earlier correction.
            labels_after = (previous if isinstance(previous, dict) else {}) | labels
            if not undo:
                corrections[path] = "exclude" if exclude else labels_after or "keep"
            if labels and file in samples:
                correct_sample(samples[file], labels)  # raises LookoutError for a box outside the image
        save_params(validate_settings(Params, tree, "data correct"), base=params)
    print(f"Updated the corrections in {layout.PARAMS}. Next: lookout run")


def _parse_boxes(class_name: str, values: list[str]) -> ClassLabels:
    from fire_core.data.corrections import parse_box

    if values in (["none"], ["unlabelled"]):
        return [] if values == ["none"] else "unlabelled"
    try:
        for value in values:
            parse_box(value)
    except ValueError as error:
        raise LookoutError(f"--{class_name}: {error}; `none` and `unlabelled` must be given alone") from error
    return values


def require_data() -> None:
    """Raise LookoutError unless the current directory is a workspace, or a clone of one."""
    if not layout.MARKER.exists() and not layout.DVC_LOCK.exists():
        raise LookoutError(f"{Path.cwd()}: no data has been added here; start with `lookout data add PATH`")
