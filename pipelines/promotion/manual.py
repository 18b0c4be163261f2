"""Changes of champion that a person asks for: `lookout promote` and `lookout rollback`."""

from pathlib import Path

from fire_core.errors import LookoutError
from fire_core.inference.bundle import Bundle
from fire_core.logs import log_message
from pipelines.config.params import Params
from pipelines.promotion import mirror
from pipelines.promotion.log import PromotionLog, PromotionRecord
from pipelines.promotion.promote import Champion, get_kept_components, link_champion, promote_version, sync_champion
from pipelines.promotion.smoke_test import smoke_test_bento
from pipelines.promotion.versions import read_component_sources, register_version
from pipelines.serving.bento import ensure_bento
from pipelines.tracking.registry import Registry
from pipelines.tracking.runs import translate_mlflow_errors
from pipelines.workspace import layout
from pipelines.workspace.errors import TransientError
from pipelines.workspace.lifecycle import get_champion_lock

_VERSION_FIELDS = {"version", "name", "source_uri", "demo", "components"}  # of a PromotionRecord


def register_run_version(registry: Registry, run_id: str, params: Params) -> int:
    """Return the version with the model of the run `run_id` and the champion's other components."""
    champion, bundle = sync_champion(registry), registry.register_run(run_id)
    new, kept = read_component_sources(registry, bundle), get_kept_components(registry, champion, bundle.info.demo)
    if champion and all(name in kept and kept[name].identity == source.identity for name, source in new.items()):
        bundle = champion.bundle
    elif kept.keys() - new.keys():
        bundle = register_version(registry, new, kept, params)
    return registry.get_version_number(bundle)


def promote_manually(registry: Registry, version: int, reason: str) -> Champion:
    """Make `version` the champion without the gate."""
    with get_champion_lock():
        replaced = sync_champion(registry)
        if replaced and replaced.record.version == version:
            raise LookoutError(f"{replaced.record.name} is the champion already")
        if champion := promote_version(registry, version, replaced, "override", reason):
            return champion
    raise LookoutError("the champion changed meanwhile, so nothing was done; see `lookout compare`, and try again")


def roll_back(reason: str) -> Champion:
    """Restore the champion's predecessor. If MLflow is unavailable, the next `sync_champion` updates it."""
    with get_champion_lock():
        try:
            with translate_mlflow_errors():
                registry: Registry | None = (connected := Registry())
                log = mirror.read_log(connected)
        except TransientError as error:
            registry, log = None, PromotionLog.load()
            if not log.records:  # it has not been imported from MLflow yet
                raise
            log_message(f"Rolling back without MLflow, which the next run updates: {error}")
        record, bundle, newest_version = _prepare_rollback(registry, log, reason)
        smoke_test_bento(ensure_bento(bundle), bundle)
        log.add_promotion(record, newest_version)
        log.save()
        champion = link_champion(bundle, record)
        try:
            with translate_mlflow_errors():
                return (registry and sync_champion(registry)) or champion
        except TransientError as error:
            log_message(f"The rollback is complete, and the next run updates MLflow: {error}")
            return champion


def _prepare_rollback(registry: Registry | None, log: PromotionLog, reason: str) -> tuple[PromotionRecord, Bundle, int]:
    """Return the record and the bundle of the predecessor, and the newest version's number."""
    if log.champion is None:
        raise LookoutError(f"{Path.cwd()}: there is no champion to roll back")
    registered = mirror.index_versions(registry) if registry else {}
    for earlier in filter(None, map(log.find_record, reversed(log.champion.predecessors))):
        version, directory = earlier.version or 0, layout.REGISTERED / str(earlier.version)
        if registry and mirror.is_registered(registered, version, earlier.source_uri):
            record = mirror.create_record(registry, version, "rollback", reason)
            return record, registry.fetch_bundle(version), max(registered)
        if not registry:
            if not directory.is_dir():
                raise LookoutError(f"{directory} was pruned, so restoring {earlier.name} needs MLflow")
            record = PromotionRecord(how="rollback", reason=reason, **earlier.model_dump(include=_VERSION_FIELDS))
            local_versions = [int(path.name) for path in layout.REGISTERED.iterdir() if path.name.isdecimal()]
            return record, Bundle.open(directory), max(local_versions)
    raise LookoutError(
        f"no earlier champion than v{log.champion_version} is left; `lookout promote VERSION` takes any version"
    )
