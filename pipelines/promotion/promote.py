"""Makes a model the champion: rank, gate, register, smoke test, log.

Appending to the promotion log commits a promotion. The bento is built and tested before that step, and the link and
MLflow's alias are updated after it. After a kill at any point, the link names a complete model that has a bento, and
the next `sync_champion` finishes the promotion.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from fire_core.data.sample import read_samples
from fire_core.fingerprint import compute_digest, fingerprint_code
from fire_core.inference.bundle import DETECTOR, Bundle
from fire_core.logs import log_message
from pipelines.config.params import Params
from pipelines.promotion import mirror
from pipelines.promotion.blocks import get_block_reason
from pipelines.promotion.change_gate import evaluate_change_candidate
from pipelines.promotion.gate import Decision, combine_decisions, compute_common_map50, evaluate_candidate
from pipelines.promotion.leaderboard import compare_versions
from pipelines.promotion.log import PromotionKind, PromotionLog, PromotionRecord
from pipelines.promotion.smoke_test import smoke_test_bento
from pipelines.promotion.versions import BUDGET_TAG, ComponentSource, read_component_sources, register_version
from pipelines.serving.bento import ensure_bento, export_bento, set_latest_bento
from pipelines.tracking.client import mark_server_in_use
from pipelines.tracking.registry import Registry
from pipelines.tracking.trained_model import PARENT_WEIGHTS_TAG, TRAINING_TAG, TrainedModel
from pipelines.workspace import layout
from pipelines.workspace.data_version import hash_splits
from pipelines.workspace.files import read_json, write_json, write_link
from pipelines.workspace.lifecycle import get_champion_lock, get_lock

TaskDecorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_DECISION_DIRECTORY = layout.CACHE / "decisions"
_EXPORT_STATE_FILE = layout.STATE / "bento-export.json"
_CANDIDATES_TAG = "candidates"  # followed by a digest of the models of the run that registered the version
_GATE_INPUTS_TAG = "gate_question"  # a digest of the inputs of the decision in the tag `gate`


@dataclass(frozen=True)
class Champion:
    bundle: Bundle
    bento: str
    record: PromotionRecord


@dataclass(frozen=True)
class PromotionResult:
    candidate: Bundle
    registered: bool  # whether this run registered a version
    decision: Decision | None  # None if the candidate was already the champion
    champion: Champion | None
    too_slow: dict[str, str]  # the refusal reason, by name, of each other version that exceeded gate.max_latency_ms


def promote_best_model(
    registry: Registry,
    models: Sequence[TrainedModel],
    run_ids: Mapping[str, str],
    params: Params,
    as_task: TaskDecorator = lambda function: function,
) -> PromotionResult:
    """Gate the best of `models` for each component, register the result, and promote it if a component has won."""
    version_count = len(registry.list_versions())
    champion = sync_champion(registry, models, run_ids)
    detectors = as_task(rank_models)([model for model in models if model.bundle.info.detector])
    ranked = [*detectors, *(model for model in models if not model.bundle.info.detector)]
    sources = [ComponentSource.from_model(model, run_ids[model.model]) for model in ranked]
    while True:  # the gate holds no lock, so it runs again if the champion changed meanwhile
        candidate, decision, too_slow = _challenge_champion(registry, sources, champion, params, as_task)
        is_final = not (decision and decision.promote) or as_task(promote_version)(
            registry, candidate.info.version, champion, "gate", decision.reason
        )
        champion = sync_champion(registry) if decision else champion
        if is_final:
            break
    if has_registered := len(registry.list_versions()) > version_count:
        as_task(compare_versions)(registry, PromotionLog.load())
    export_champion(champion, params.bento_export)
    return PromotionResult(candidate, has_registered, decision, champion, too_slow)


def rank_models(models: Sequence[TrainedModel]) -> list[TrainedModel]:
    """Sort `models` by val mAP50, best first. The test split is reserved for the gate."""
    scores = [model.scores["val"].get("map50", 0.0) for model in models]
    if len({model.scores["val"]["images"] for model in models}) > 1:  # a warm-start parent trained on part of val
        val_samples = read_samples(layout.get_manifest_path("val"))
        scores = compute_common_map50([model.bundle for model in models], val_samples)[0] or scores
    return [model for _, model in sorted(zip(scores, models, strict=True), key=lambda pair: -pair[0])]


def run_gate(registry: Registry, source: ComponentSource, champion: Champion | None, params: Params) -> Decision:
    """Decide whether a newly trained component may replace the champion's. Decisions are cached by their inputs."""
    if champion and source.bundle.info.demo and not champion.record.demo:
        return Decision(False, "a demo model never replaces one trained on real data")
    if reason := get_block_reason(PromotionLog.load(), registry, source):
        return Decision(False, f"{reason}; `lookout promote {source.tags['run_id']}` undoes that")
    is_opponent = (
        champion and champion.record.demo == source.bundle.info.demo and source.name in champion.record.components
    )
    opponent = champion.bundle if champion and is_opponent else None
    cache_file = _DECISION_DIRECTORY / f"{_hash_gate_inputs(source, champion, params)}.json"
    if cache_file.exists():
        return Decision(**read_json(cache_file))
    if source.name == DETECTOR:
        tested_on = mirror.load_test_digests(registry, registry.get_version_number(opponent)) if opponent else None
        samples, val_samples = (read_samples(layout.get_manifest_path(split)) for split in ("test", "val"))
        decision = evaluate_candidate(source.bundle, opponent, samples, params.gate, tested_on, val_samples)
    else:
        decision = evaluate_change_candidate(source.bundle, opponent, params.false_alerts_per_day, params.gate)
    if not decision.is_too_slow:
        write_json(cache_file, asdict(decision))
    return decision


def register_candidate(
    registry: Registry,
    candidates: Mapping[str, ComponentSource],
    decisions: Mapping[str, Decision],
    kept: Mapping[str, ComponentSource],
    champion: Champion | None,
    params: Params,
) -> tuple[Bundle, Decision | None]:
    """Return the version of the `candidates` that won, or of all if none did, and the combined decision.

    The version has the champion's other components. The decision is None if it is the champion.
    """
    winners = {name: candidates[name] for name, decision in decisions.items() if decision.promote}
    decision, budget = combine_decisions(decisions), f"{params.false_alerts_per_day:g}"
    old_budget = registry.get_version(champion.record.version).tags.get(BUDGET_TAG, budget) if champion else budget
    candidates_key = f"{_CANDIDATES_TAG}.{compute_digest(*(source.identity for source in candidates.values()))[:12]}"
    if winners:
        bundle = register_version(registry, winners, kept, params)
    elif champion and kept and budget != old_budget:
        bundle = register_version(registry, {}, kept, params)
        decision = Decision(
            True, f"false_alerts_per_day changed from {old_budget} to {budget}, which moves its thresholds"
        )
        if registry.get_version_number(bundle) <= champion.record.passed_over:
            decision = Decision(False, f"{champion.record.name} was chosen over it by hand")
    elif champion and not decisions:
        bundle = champion.bundle
    elif entries := [entry for entry in registry.find_versions(candidates_key, "true") if "pruned" not in entry.tags]:
        bundle = registry.fetch_bundle(max(int(entry.version) for entry in entries))
    else:
        bundle = register_version(registry, candidates, kept, params)
    version = registry.get_version_number(bundle)
    if champion and champion.record.version == version:
        return bundle, None
    # Without this tag, the next run would register a component that has just lost as another version.
    if len(candidates) > 1 or BUDGET_TAG in registry.get_version(version).tags:
        registry.client.set_model_version_tag(registry.model_name, str(version), candidates_key, "true")
    for source in () if decision.promote else candidates.values():  # a blocked model now has a version to name
        decision = replace(decision, reason=decision.reason.replace(source.tags["run_id"], str(version)))
    if DETECTOR in winners:
        test_samples = read_samples(layout.get_manifest_path("test"))
        mirror.save_test_digests(registry, version, [sample.digest for sample in test_samples])
    _save_decision(registry, version, decision, [_hash_gate_inputs(s, champion, params) for s in candidates.values()])
    return bundle, decision


def promote_version(
    registry: Registry, version: int, replaced: Champion | None, how: PromotionKind, reason: str
) -> Champion | None:
    """Make `version` the champion. Return None, and change nothing, if `replaced` is no longer the champion."""
    with get_champion_lock():
        bundle = registry.fetch_bundle(version)
        smoke_test_bento(ensure_bento(bundle), bundle)
        log = mirror.read_log(registry)
        if log.champion_version != (replaced and replaced.record.version):
            return None
        log.add_promotion(mirror.create_record(registry, version, how, reason), max(mirror.index_versions(registry)))
        log.save()
        return sync_champion(registry)


def sync_champion(
    registry: Registry, models: Sequence[TrainedModel] = (), run_ids: Mapping[str, str] | None = None
) -> Champion | None:
    """Log the changes that were made in MLflow, then make the link and MLflow match the log.

    A champion that this registry lacks is registered in it, from `models` if it is among them.
    """
    with get_champion_lock():
        log = mirror.read_log(registry)
        record = log.champion
        if record and not mirror.is_registered(mirror.index_versions(registry), record.version, record.source_uri):
            version = _register_champion(registry, record, models, run_ids or {})
            reason = f"it was {record.name}, the champion of another registry"
            record = log.add_promotion(mirror.create_record(registry, version, "carried over", reason), version)
        elif record and record.version and not record.components:  # imported without a local copy
            record.components = mirror.create_record(registry, record.version, record.how, record.reason).components
        log.save()
        champion = None
        if record and record.version:
            mark_server_in_use()
            champion = link_champion(registry.fetch_bundle(record.version), record)
        else:
            layout.CHAMPION.unlink(missing_ok=True)
        mirror.write_log(registry, log, champion.bento if champion else None)
        return champion


def link_champion(bundle: Bundle, record: PromotionRecord) -> Champion:
    """Point models/champion and the bento tag `latest` at `bundle`, once it has a bento."""
    bento = ensure_bento(bundle)
    write_link(layout.CHAMPION, Path(str(record.version)))
    set_latest_bento(bento)
    return Champion(bundle, bento, record)


def export_champion(champion: Champion | None, destination: str | None) -> None:
    """Export the champion's bento to `destination`, unless that was the last export to succeed."""
    if champion and destination:
        with get_lock("bento-export"):  # not the champion lock, or a rollback would wait for a slow upload
            state = {"export": compute_digest(champion.bento, destination)}
            # A later change of champion has exported its own bento, which this one must not overwrite.
            if read_json(_EXPORT_STATE_FILE) != state and PromotionLog.load().champion == champion.record:
                _EXPORT_STATE_FILE.unlink(missing_ok=True)  # a failed export may still have replaced `latest`
                export_bento(champion.bento, destination)
                write_json(_EXPORT_STATE_FILE, state)


def get_kept_components(registry: Registry, champion: Champion | None, is_demo: bool) -> dict[str, ComponentSource]:
    """Return the champion's components that a new version can keep. Demo and real components are never combined."""
    return read_component_sources(registry, champion.bundle) if champion and champion.record.demo == is_demo else {}


def _challenge_champion(
    registry: Registry,
    sources: Sequence[ComponentSource],
    champion: Champion | None,
    params: Params,
    as_task: TaskDecorator,
) -> tuple[Bundle, Decision | None, dict[str, str]]:
    """Judge the best of `sources` for each component, and register the resulting version.

    Return that version, the decision on it, and the refusal reasons of the other detectors that were too slow.
    """
    kept = get_kept_components(registry, champion, sources[0].bundle.info.demo)

    def judge_source(source: ComponentSource) -> Decision | None:
        is_kept = source.name in kept and kept[source.name].identity == source.identity
        return None if is_kept else as_task(run_gate)(registry, source, champion, params)

    candidates, decisions, slow_reasons = {}, {}, {}
    for name in dict.fromkeys(source.name for source in sources):
        ranked = [source for source in sources if source.name == name]
        (candidates[name], decision), too_slow = _choose_candidate(ranked, judge_source)
        if decision:
            decisions[name] = decision
        for source, refusal in too_slow:  # registered, so that `lookout promote` can name them
            bundle = register_version(registry, {name: source}, kept, params)
            cache_key = _hash_gate_inputs(source, champion, params)
            _save_decision(registry, registry.get_version_number(bundle), refusal, [cache_key])
            if source is not candidates[name]:
                slow_reasons[bundle.info.name] = refusal.reason
    bundle, decision = as_task(register_candidate)(registry, candidates, decisions, kept, champion, params)
    return bundle, decision, slow_reasons


def _choose_candidate(
    ranked: Sequence[ComponentSource], judge_source: Callable[[ComponentSource], Decision | None]
) -> tuple[tuple[ComponentSource, Decision | None], list[tuple[ComponentSource, Decision]]]:
    """Return the first of `ranked` that is not too slow, or else the first; and those that were too slow."""
    too_slow: list[tuple[ComponentSource, Decision]] = []
    for source in ranked:
        decision = judge_source(source)
        if not (decision and decision.is_too_slow):
            return (source, decision), too_slow
        too_slow.append((source, decision))
    return too_slow[0], too_slow


def _hash_gate_inputs(source: ComponentSource, champion: Champion | None, params: Params) -> str:
    """Digest everything that the gate's decision on `source` depends on."""
    inputs = [source.identity, champion.record.id if champion else "", params.gate.model_dump_json()]
    if source.name == DETECTOR:
        return compute_digest(*inputs, hash_splits("test"), fingerprint_code("pipelines.promotion.gate"))
    manifests = (layout.get_clip_manifest_path(split).read_bytes() for split in ("val", "test"))
    code = fingerprint_code("pipelines.promotion.change_gate")
    return compute_digest(*inputs, *manifests, str(params.false_alerts_per_day), code)


def _save_decision(registry: Registry, version: int, decision: Decision, cache_keys: Sequence[str]) -> None:
    mirror.save_decision(registry, version, decision)
    entry, digest = registry.get_version(version), compute_digest(*cache_keys)
    if mirror.load_decision(entry) == decision and entry.tags.get(_GATE_INPUTS_TAG) != digest:
        registry.client.set_model_version_tag(registry.model_name, str(version), _GATE_INPUTS_TAG, digest)


def _register_champion(
    registry: Registry, record: PromotionRecord, models: Sequence[TrainedModel], run_ids: Mapping[str, str]
) -> int:
    """Register the champion of another registry in this one, where any model could otherwise replace it."""
    log_message(f"This MLflow registry has no champion; carrying over {record.name}")
    weights = [component.weights for component in record.components.values()]
    for model in models:  # its run has the snapshot that `data restore` needs
        if weights == [component.weights_digest for component in model.bundle.info.components.values()]:
            bundle = registry.find_bundle(model) or registry.register_model(model, run_ids[model.model])
            return registry.get_version_number(bundle)
    tags = {"carried_over": compute_digest(*weights)}
    if existing := registry.find_versions("carried_over", tags["carried_over"]):  # by an attempt that was killed
        return int(existing[0].version)
    if origin := record.components.get(DETECTOR):
        tags |= {TRAINING_TAG: origin.training, PARENT_WEIGHTS_TAG: origin.parent_weights or "none"}
    bundle = Bundle.open(layout.REGISTERED / str(record.version))
    return registry.get_version_number(registry.register_bundle(bundle, None, tags))
