"""The steps of a run: each stage of dvc.yaml, then tracking and promotion, which are never cached.

Prefect is imported only by the functions that create tasks, because an idle run does without it.
"""

from pathlib import Path

from fire_core.data.inventory import CHANGE_KINDS, DataDiff
from fire_core.errors import BackboneUnavailableError, LookoutError
from fire_core.fingerprint import compute_digest
from fire_core.logs import log_message
from pipelines.config.params import Params, load_params, save_params
from pipelines.config.verifier_retry import list_retry_stages
from pipelines.config.warm_start import Parent, get_parent_version, resolve_parent
from pipelines.orchestration.data_changes import compute_data_changes, ensure_baseline
from pipelines.orchestration.outcome import Outcome
from pipelines.promotion.cleanup import prune_after_run
from pipelines.promotion.mirror import read_log
from pipelines.promotion.promote import promote_best_model, sync_champion
from pipelines.tracking.registry import Registry
from pipelines.tracking.runs import Tracker, translate_mlflow_errors
from pipelines.tracking.trained_model import TrainedModel
from pipelines.workspace import dvc_repo, layout
from pipelines.workspace.data_version import (
    describe_splits,
    has_detector_data,
    hash_training_data,
    is_stage_needed,
    require_three_splits,
)
from pipelines.workspace.disk import require_min_free_space, translate_disk_full_errors
from pipelines.workspace.errors import StageError
from pipelines.workspace.files import copy_file, read_json

_MAX_TAG_LENGTH = 5000  # what every MLflow backend supports


@translate_disk_full_errors()
@translate_mlflow_errors()
def run_steps() -> Outcome:
    """Run every step as a Prefect task. Call this from a flow, in a locked and configured workspace."""
    from pipelines.orchestration.flow_runs import get_flow_run_name, publish_outcome
    from pipelines.orchestration.tasks import create_task

    params, registry = load_params(), Registry()
    ensure_baseline()
    create_task(dvc_repo.version_inputs)()
    with dvc_repo.share_stage_imports():
        reproduced, skipped = _reproduce_stages(params, registry)
    data, models = compute_data_changes(params), _read_models(params, skipped)
    tags = {"preset": str(params.preset), "prefect_flow_run": get_flow_run_name()}
    run_ids = create_task(_log_model_runs)(registry.tracker, models, data.diff, tags)
    promotion = promote_best_model(registry, models, run_ids, params, create_task)
    create_task(prune_after_run)(params.models)
    outcome = Outcome(**vars(promotion), reproduced=reproduced, skipped=skipped, results=models, data=data)
    publish_outcome(outcome)
    data.save()
    return outcome


@translate_mlflow_errors()
def run_idle_steps(params: Params) -> Outcome:
    """Run the uncached steps without Prefect, when no stage is stale. They repair the champion's link and bento."""
    registry, data, models = Registry(), compute_data_changes(params, is_idle=True), _read_models(params, {})
    run_ids = _log_model_runs(registry.tracker, models, data.diff, {"preset": str(params.preset)})
    promotion = promote_best_model(registry, models, run_ids, params)
    prune_after_run(params.models)
    data.save()
    return Outcome(**vars(promotion), reproduced=[], skipped={}, results=models, data=data)


def _reproduce_stages(params: Params, registry: Registry) -> tuple[list[str], dict[str, str]]:
    """Return the stages that were stale, and the reason for each model that was skipped."""
    from pipelines.orchestration.tasks import create_task, run_stage_task

    reproduced: list[str] = []
    skipped: dict[str, str] = {}
    retry_stages = list_retry_stages(params)
    for stage in dvc_repo.list_stages():
        model = dvc_repo.get_stage_model(stage)
        if model in skipped or not is_stage_needed(stage):
            continue
        require_min_free_space()
        force = stage in retry_stages or (stage == "parent" and _has_stale_backbone_digest(params))
        if stage == "parent":
            create_task(_choose_parent)(params, registry)
        try:
            with registry.tracker.track_stage(stage):
                if run_stage_task(stage, force):
                    reproduced.append(stage)
        except StageError as error:
            if not model or error.error_type is not BackboneUnavailableError:
                raise
            skipped[model] = str(error)
            log_message(f"Skipping {model}, which the next run retries: {error}")
        if stage == "split":
            for line in describe_splits().split("\n"):
                log_message(line)
            if has_detector_data():
                require_three_splits()
            else:
                log_message("There are no labelled images, so only the change model is trained.")
    return reproduced, skipped


def _read_models(params: Params, skipped: dict[str, str]) -> list[TrainedModel]:
    """Return the detectors that were trained, and the change model if there is one."""
    models = [
        TrainedModel.from_files(name, params.resolve_recipe(recipe), layout.ModelFiles.from_name(name))
        for name, recipe in params.models.items()
        if name not in skipped and has_detector_data()
    ]
    if change_model := TrainedModel.from_change_files(params.resolve_change_recipe()):
        models.append(change_model)
    if not models:
        reason = next(iter(skipped.values()), "there are no labelled images, and `change` is null")
        raise LookoutError(f"no model could be trained: {reason}")
    return models


def _log_model_runs(
    tracker: Tracker, models: list[TrainedModel], diff: DataDiff, tags: dict[str, str]
) -> dict[str, str]:
    """Complete each model's MLflow run, and return the run ids by model. Only a new run gets `tags`."""
    counts = diff.count_changes().values()
    tags = tags | {f"data_{kind}": str(sum(count[kind] for count in counts)) for kind in CHANGE_KINDS}
    tags["data_changes"] = diff.describe()[:_MAX_TAG_LENGTH] or "none"
    return {model.model: tracker.log_model_run(model, tags) for model in models}


def _has_stale_backbone_digest(params: Params) -> bool:
    """Return whether any backbone weights, which DVC does not track, differ from those that were recorded."""
    return any(
        read_json(layout.PARENT / f"{model}.json").get("backbone", "") != recipe.digest_backbone_weights()
        for model, recipe in params.models.items()
        if (layout.PARENT / f"{model}.json").exists()
    )


def _choose_parent(params: Params, registry: Registry) -> None:
    """Resolve `warm_start`, and version the parent's weights as an input, so that a clone needs no registry."""
    parent, champion = params.parent, None
    if params.warm_start == "champion":
        is_foreign = parent.version and registry.is_foreign(parent.version)
        champion = sync_champion(registry)
        if is_foreign or (
            parent.version and _was_rolled_back(registry, _fetch_parent_weights(registry, parent.version))
        ):
            parent = Parent()
    parent = resolve_parent(parent, params.warm_start, champion.bundle if champion else None, hash_training_data())
    version = get_parent_version(params.warm_start, parent)
    copy_path = layout.get_parent_copy_path(version) if version else None
    # The number alone does not identify a model: in a clone's registry it can name another.
    stale_copies = [path for path in layout.PARENT_COPIES.glob("*") if path != copy_path or parent != params.parent]
    for path in stale_copies:
        path.unlink()
    if version and _was_rolled_back(registry, _fetch_parent_weights(registry, version)):
        log_message(f"warm_start: v{version} was rolled back, so the gate will refuse a model that starts from it.")
    if parent != params.parent:
        save_params(params.model_copy(update={"parent": parent}), base=params)
    if version or stale_copies:
        dvc_repo.version_inputs()


def _was_rolled_back(registry: Registry, weights: Path) -> bool:
    return read_log(registry).was_rolled_back(compute_digest(weights.read_bytes()))


def _fetch_parent_weights(registry: Registry, version: int) -> Path:
    """Return the versioned copy of `version`'s weights, which is created from the registry if it is missing."""
    copy_path = layout.get_parent_copy_path(version)
    if not copy_path.exists():
        copy_file(registry.fetch_bundle(version).directory / layout.WEIGHTS_NAME, copy_path)
    return copy_path
