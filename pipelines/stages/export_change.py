"""Export the change model, if one was trained, to a bundle that has no other component."""

from typing import Any

from fire_core.fingerprint import compute_digest
from fire_core.inference.bundle import CHANGE, Bundle, BundleInfo, Component, Provenance
from fire_core.inference.change import read_change_info
from fire_core.inference.file_names import CHANGE_WEIGHTS_FILE
from fire_core.logs import log_message
from pipelines.workspace import layout
from pipelines.workspace.files import write_text


def run(plan: dict[str, Any]) -> None:
    files = layout.ModelFiles(layout.CHANGE)
    weights, component_directory = files.trained / CHANGE_WEIGHTS_FILE, files.bundle / CHANGE
    if not weights.exists():
        return write_text(files.bundle / layout.KEEP_NAME, "")
    from fire_core.export.change_export import export_change_model  # torch takes seconds to import

    log_message("Exporting the change model")
    export_change_model(weights, component_directory)
    change_info = read_change_info(component_directory)
    provenance = Provenance(
        demo=change_info.demo,
        data_hash=compute_digest(layout.get_clip_manifest_path("train").read_bytes()),
        code_hash=plan["code"],
        trained_on=change_info.trained_on,
    )
    component = Component.from_files(files.bundle, sorted(component_directory.iterdir()), provenance)
    Bundle(files.bundle, BundleInfo(components={CHANGE: component}, **provenance.model_dump())).write_info()
