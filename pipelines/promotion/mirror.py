"""Mirrors the promotion log and the gate's decisions to MLflow, and reads the changes that others make there."""

import json
from collections.abc import Collection, Mapping
from dataclasses import asdict
from datetime import datetime

from mlflow.entities.model_registry import ModelVersion

from fire_core.data.ledger import read_ledger
from fire_core.fingerprint import compute_digest
from fire_core.inference.bundle import DETECTOR, VERIFIER, Bundle
from pipelines.output import escape_markdown, format_markdown_table
from pipelines.promotion.gate import Decision
from pipelines.promotion.log import AliasRecord, Block, ComponentOrigin, PromotionKind, PromotionLog, PromotionRecord
from pipelines.tracking.registry import CHAMPION_ALIAS, Registry
from pipelines.tracking.runs import SNAPSHOT_ARTIFACT, download_run_artifact
from pipelines.tracking.trained_model import PARENT_WEIGHTS_TAG, TRAINING_TAG
from pipelines.workspace import layout
from pipelines.workspace.files import read_json, read_linked_version

Versions = Mapping[int, ModelVersion]

_RECORD_PREFIX = "promotion."  # of a version's tags, each of which holds one record
_CELL_PADDING = "&emsp;"  # MLflow's page leaves no space between columns
_MAX_DESCRIPTION_LENGTH = 5000  # of MLflow's database column


def read_log(registry: Registry) -> PromotionLog:
    """Return the log with unsaved entries for what people and other workspaces have changed in MLflow."""
    log, versions = PromotionLog.load(), index_versions(registry)
    known_ids = {record.id for record in log.records}
    new_records = [
        PromotionRecord.model_validate_json(value)
        for entry in versions.values()
        for key, value in entry.tags.items()
        if key.startswith(_RECORD_PREFIX) and key.removeprefix(_RECORD_PREFIX) not in known_ids
    ]
    alias = _get_alias(registry, versions)
    if new_records:
        log.entries += sorted(new_records, key=lambda record: datetime.fromisoformat(record.time))
        log.entries.append(AliasRecord(alias=log.records[-1].version, source_uri=log.records[-1].source_uri))
    elif not log.entries:
        _import_version_1(log, registry, versions, alias.alias)

    champion, last_alias = log.champion, log.last_alias
    if not is_registered(versions, last_alias.alias, last_alias.source_uri):
        last_alias = AliasRecord(alias=None)
    if alias == last_alias:  # unchanged, or stale after a kill or an offline rollback
        return log
    if alias.alias is None:
        log.entries.append(PromotionRecord(how="removed", reason="the alias was removed in MLflow"))
    elif not champion or alias != AliasRecord(alias=champion.version, source_uri=champion.source_uri):
        how: PromotionKind = "rollback" if champion and alias.alias in champion.predecessors else "override"
        reason = "the alias was moved in MLflow"
        if champion and not is_registered(versions, champion.version, champion.source_uri):
            how, reason = "carried over", "it is the champion of this MLflow registry"
        log.add_promotion(create_record(registry, alias.alias, how, reason), max(versions))
    log.entries.append(alias)
    return log


def write_log(registry: Registry, log: PromotionLog, bento: str | None) -> None:
    """Update MLflow's alias, tags and history to match `log`. Writes only what differs."""
    client, name, versions, champion = registry.client, registry.model_name, index_versions(registry), log.champion
    # The alias is set first: a workspace that read a record before its alias would take the old alias for a rollback.
    if champion and log.last_alias != (alias := AliasRecord(alias=champion.version, source_uri=champion.source_uri)):
        client.set_registered_model_alias(name, CHAMPION_ALIAS, str(champion.version))
        log.entries.append(alias)
        log.save()
    for number, tags in _build_version_tags(log, versions).items():
        if bento and number == log.champion_version:
            tags["bento"] = bento
        for key, value in tags.items():
            if value and versions[number].tags.get(key) != value:
                client.set_model_version_tag(name, str(number), key, value)
            elif not value and key in versions[number].tags:
                client.delete_model_version_tag(name, str(number), key)
    old_description = client.get_registered_model(name).description
    description = _replace_section(
        old_description, "Promotion history", format_markdown_table(*log.format_history(), _CELL_PADDING)
    )
    if log.records and description != old_description:
        client.update_registered_model(name, description)


def create_record(registry: Registry, version: int, how: PromotionKind, reason: str) -> PromotionRecord:
    """Return a record that makes `version` the champion."""
    entry, bundle = registry.get_version(version), registry.fetch_bundle(version)
    return PromotionRecord(
        how=how,
        reason=reason,
        version=version,
        name=bundle.info.name,
        source_uri=str(entry.source),
        demo=bundle.info.demo,
        components=get_component_origins(bundle, entry.tags),
    )


def get_component_origins(bundle: Bundle, version_tags: Mapping[str, str]) -> dict[str, ComponentOrigin]:
    """Return each component's origin. That of a format 1 bundle is in its `version_tags`."""
    origins = {}
    for name, component in bundle.info.components.items():
        tags = {**version_tags, **component.tags}
        origins[name] = ComponentOrigin(
            weights=component.weights_digest,
            training="" if name == VERIFIER else tags.get(TRAINING_TAG, ""),  # or its block would cover its detector
            data_hash=component.data_hash,
            parent_weights=tags.get(PARENT_WEIGHTS_TAG, "").removeprefix("none"),
        )
    return origins


def index_versions(registry: Registry) -> Versions:
    """Return the registry's versions by number."""
    return {int(entry.version): entry for entry in registry.list_versions()}


def is_registered(versions: Versions, number: int | None, source_uri: str) -> bool:
    """Return whether the version `number` exists, and is not merely another registry's version with that number."""
    return number is not None and number in versions and versions[number].source == source_uri


def load_decision(entry: ModelVersion) -> Decision | None:
    """Return the gate's last decision on a version."""
    return Decision(**json.loads(entry.tags["gate"])) if "gate" in entry.tags else None


def save_decision(registry: Registry, version: int, decision: Decision) -> None:
    """Store `decision` in the version's tag, and in its description, which MLflow's page shows in full."""
    entry = registry.get_version(version)
    previous = load_decision(entry)
    if previous == decision or (previous and not decision.figures):  # a block does not replace the gate's evidence
        return
    text = f"{'Passed' if decision.promote else 'Refused'} because {escape_markdown(decision.reason)}.\n\n"
    text += format_markdown_table(*decision.format_table(), _CELL_PADDING)
    description = _replace_section(entry.description, "Gate", text)
    registry.client.update_model_version(registry.model_name, str(version), description)
    registry.client.set_model_version_tag(registry.model_name, str(version), "gate", json.dumps(asdict(decision)))


def save_test_digests(registry: Registry, version: int, digests: Collection[str]) -> None:
    """Store the digests of the test images on which the gate promotes `version`."""
    run_id = str(registry.get_version(version).run_id)
    registry.client.log_text(run_id, "\n".join(sorted(digests)), f"promotion/v{version}-tested-on.txt")


def load_test_digests(registry: Registry, version: int) -> set[str]:
    """Return the digests of the test split when the gate promoted `version`, or else when it was registered."""
    run_id = registry.get_version(version).run_id
    with download_run_artifact(registry.client, run_id, f"promotion/v{version}-tested-on.txt") as file:
        if file:
            return set(file.read_text(encoding="utf-8").split())
    with download_run_artifact(registry.client, run_id, f"{SNAPSHOT_ARTIFACT}/{layout.LEDGER.name}") as file:
        entries = read_ledger(file).entries if file else {}
    return {digest for digest, entry in entries.items() if entry.split == "test"}


def _get_alias(registry: Registry, versions: Versions) -> AliasRecord:
    number = registry.client.get_registered_model(registry.model_name).aliases.get(CHAMPION_ALIAS)
    if number is None:
        return AliasRecord(alias=None)
    entry = versions.get(int(number)) or registry.get_version(int(number))
    return AliasRecord(alias=int(number), source_uri=str(entry.source))


def _build_version_tags(log: PromotionLog, versions: Versions) -> dict[int, dict[str, str]]:
    """Return the tags of each former and current champion. An empty value deletes a tag."""
    tags: dict[int, dict[str, str]] = {}
    previous_tags: dict[str, str] = {}
    for record in log.records:
        if record.how == "rollback":
            previous_tags["rolled_back"] = record.time
        previous_tags = {}
        if record.version and is_registered(versions, record.version, record.source_uri):
            previous_tags = tags.setdefault(record.version, {})
            previous_tags |= {
                _RECORD_PREFIX + record.id: record.model_dump_json(),
                "promotion": record.model_dump_json(include={"how", "reason", "time", "predecessors", "passed_over"}),
            }
            if record.how == "override":
                previous_tags["override"] = f"{record.time}: {record.reason}"
    if log.champion_version in tags:
        tags[log.champion_version]["rolled_back"] = ""
    return tags


def _import_version_1(log: PromotionLog, registry: Registry, versions: Versions, alias: int | None) -> None:
    """Fill an empty log from the link, the tags and vetoes.json, which held this state before the log existed."""
    linked = read_linked_version()
    if linked and registry.is_foreign(linked):
        bundle = Bundle.open(layout.CHAMPION)
        champion = PromotionRecord(how="gate", reason="models/champion names it", version=linked, name=bundle.info.name)
        champion.components = get_component_origins(bundle, {})
    elif version := linked or alias:
        records = {
            number: _read_version_1_record(entry, versions)
            for number, entry in versions.items()
            if number == version or "bento" in entry.tags  # only champions had that tag
        }
        for number, record in records.items():
            if registry.has_local_copy(versions[number]):
                record.components = get_component_origins(registry.fetch_bundle(number), versions[number].tags)
        champion = records.pop(version)
        champion_time = datetime.fromisoformat(champion.time)
        for record in sorted(records.values(), key=lambda record: datetime.fromisoformat(record.time)):
            if record.version == alias and datetime.fromisoformat(record.time) > champion_time:
                continue  # the link lags behind the alias, which `read_log` records next
            record.time = min(record.time, champion.time, key=datetime.fromisoformat)
            log.entries.append(record)
    else:
        return
    champion.blocks = _read_version_1_blocks(registry, versions)
    log.entries += [champion, AliasRecord(alias=champion.version, source_uri=champion.source_uri)]


def _read_version_1_record(entry: ModelVersion, versions: Versions) -> PromotionRecord:
    number, is_demo = int(entry.version), entry.tags.get("demo") == "true"
    former_champions = [
        earlier
        for earlier, other in versions.items()
        if earlier < number and "bento" in other.tags and other.tags.get("demo") == entry.tags.get("demo")
    ]
    created = datetime.fromtimestamp(entry.creation_timestamp / 1000).astimezone().isoformat(timespec="seconds")
    defaults = {"how": "gate", "reason": "the alias named it", "time": created, "predecessors": former_champions}
    return PromotionRecord(
        **defaults | json.loads(entry.tags.get("promotion", "{}")),
        id=compute_digest(str(entry.source))[:12],  # equal in all workspaces that share the registry
        version=number,
        name=f"{entry.tags.get('architecture')} v{number}{' (demo)' * is_demo}",
        source_uri=str(entry.source),
        demo=is_demo,
    )


def _read_version_1_blocks(registry: Registry, versions: Versions) -> list[Block]:
    """Convert the `veto.DIGEST` keys, where DIGEST is of a model's weights or of its training inputs."""
    tags = read_json(layout.STATE / "vetoes.json") | registry.client.get_registered_model(registry.model_name).tags
    causes = {key.removeprefix("veto."): cause for key, cause in tags.items() if key.startswith("veto.")}
    blocks = []
    for number, entry in versions.items():
        if "bento" in entry.tags and (cause := causes.get(entry.tags.get(TRAINING_TAG, ""))):
            origin = get_component_origins(registry.fetch_bundle(number), entry.tags)[DETECTOR].model_dump()
            blocks.append(Block(**origin, cause=cause, version=number, covers_recipe=cause == "rolled back"))
    other_digests = causes.keys() - {digest for block in blocks for digest in (block.weights, block.training)}
    return blocks + [Block(weights=digest, training=digest, cause=causes[digest]) for digest in sorted(other_digests)]


def _replace_section(description: str | None, title: str, text: str) -> str:
    """Replace the last section of `description`, keeping what a person wrote above it. Excess lines are dropped."""
    heading = f"### {title}\n"
    result = f"{(description or '').partition(heading)[0].rstrip()}\n\n{heading}\n{text}\n".lstrip()
    return result[:_MAX_DESCRIPTION_LENGTH].rpartition("\n")[0]
