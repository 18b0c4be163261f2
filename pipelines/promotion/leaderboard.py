"""The registered versions side by side, scored on one common test set, and that comparison in MLflow."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from typing import Any, Self

from mlflow.entities import Dataset, DatasetInput, Metric, Run
from mlflow.entities.model_registry import ModelVersion

from fire_core.data.sample import Sample, read_samples
from fire_core.errors import LookoutError
from fire_core.evaluation.bootstrap import SceneScores, compute_intervals, compute_paired_intervals
from fire_core.evaluation.comparison import MAP50_CHECK
from fire_core.evaluation.false_alarms import FALSE_ALARMS_AT_RECALL_KEY
from fire_core.evaluation.matching import Matches
from fire_core.evaluation.metrics import score_detections
from fire_core.fingerprint import compute_digest
from fire_core.inference.bundle import DETECTOR, Bundle
from fire_core.inference.predictions import select_unseen_samples
from fire_core.logs import log_message
from fire_core.watching.model import get_alert_thresholds
from fire_core.watching.scoring import score_clips, summarize_scores
from pipelines.promotion.assembly import load_clip_detections, read_unseen_clips
from pipelines.promotion.gate import Decision
from pipelines.promotion.log import PromotionLog
from pipelines.promotion.mirror import load_decision
from pipelines.tracking.registry import Registry
from pipelines.tracking.training_log import get_timestamp_ms
from pipelines.workspace import layout
from pipelines.workspace.data_version import hash_splits
from pipelines.workspace.predictions import load_predictions

SCORES = (
    *("map50", "map50_low", "map50_high", "map50_95"),
    *("smoke_recall", "fire_recall", "false_alarm_rate", FALSE_ALARMS_AT_RECALL_KEY),
)
DELTAS = ("map50_delta", "map50_delta_low", "map50_delta_high")  # against the reference, on the common test set
MAX_COMPARED_VERSIONS = 10  # the newest, unless versions are named

_COMMON_TAG = "common_test_set"

FootageScores = dict[int | None, dict[str, Any]]  # the result of `summarize_scores`, by version


@dataclass(frozen=True)
class LeaderboardRow:
    version: int | None  # none for a runner-up
    architecture: str
    champion: bool
    demo: bool
    status: str
    test_set: str  # the same for versions that were scored on the same images and labels
    test_images: int | None
    scores: dict[str, float | None]  # SCORES and DELTAS
    latency_ms: float | None
    gate: Decision | None
    date: str = ""  # of its registration or, for a runner-up, its training
    run_id: str | None = None
    model_id: str | None = None  # of its logged model
    reference: str | None = None  # the model that DELTAS refer to; None if the scores are those recorded in training

    @classmethod
    def from_metrics(
        cls,
        version: int | None,
        metrics: Mapping[str, float],
        tags: Mapping[str, str],
        status: str,
        champion: bool = False,
        gate: Decision | None = None,
        **details: Any,
    ) -> Self:
        """Return a row with the test `metrics` that were recorded when the model was trained."""
        images = int(metrics["test_images"]) if "test_images" in metrics else None
        return cls(
            version=version,
            architecture=tags.get("architecture") or tags.get("model", "unknown"),
            champion=champion,
            demo=tags.get("demo") == "true",
            status=status,
            # A warm-started model is not scored on the scenes that its parent saw, so the count is part of the name.
            test_set=f"{tags['test_hash'][:8]}/{images}" if "test_hash" in tags else f"unknown/v{version}",
            test_images=images,
            scores={key: metrics.get(f"test_{key}") for key in SCORES} | dict.fromkeys(DELTAS),
            latency_ms=round(1000 / fps, 2) if (fps := metrics.get("test_fps")) else None,
            gate=gate,
            **details,
        )

    @property
    def name(self) -> str:
        return (f"v{self.version} " if self.version else "") + self.architecture + (" (demo)" if self.demo else "")

    @property
    def gain(self) -> float | None:
        """In mAP50, over the champion of its day, when the gate scored both on the same images."""
        row = next((row for row in (self.gate.figures if self.gate else []) if row["name"] == MAP50_CHECK), None)
        return None if row is None or row["champion"] is None else row["candidate"] - row["champion"]

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        return fields | fields.pop("scores")


def compare_versions(
    registry: Registry, log: PromotionLog, requested: Collection[int] = (), *, rescore: bool = True
) -> list[LeaderboardRow]:
    """Return a row for each `requested` version, oldest first; by default, for all and then for the runners-up.

    With `rescore`, the requested or newest ones are scored on a common test set, and that is logged to MLflow.
    """
    rows = [_read_row(registry, entry, log) for entry in registry.list_versions()]
    if unknown := set(requested) - {row.version for row in rows}:
        raise LookoutError(f"there is no model version {min(unknown)}; `lookout compare` lists them")
    newest = _select_versions(rows, log, requested)
    rows = [row for row in rows if row.version in requested] if requested else rows + _read_runners_up(registry)
    if not (rescore and layout.get_manifest_path("test").exists()):
        return rows
    bundles = {index: _fetch_bundle(registry, row) for index, row in enumerate(rows) if row.version in newest}
    detectors = {index: bundle for index, bundle in bundles.items() if bundle and bundle.info.detector}
    try:
        scored = _score_on_common_test_set(rows, detectors)
    except (LookoutError, OSError, ValueError) as error:  # such as when another command is changing the data
        log_message(f"The models could not be scored on a common test set: {error}")
        return rows
    if not requested:  # a subset has another test set, which would make MLflow's latest metrics incomparable
        _log_comparison(registry, list(scored.values()))
    return [scored.get(index, row) for index, row in enumerate(rows)]


def compare_on_footage(
    registry: Registry, log: PromotionLog, rows: Sequence[LeaderboardRow], requested: Collection[int]
) -> FootageScores:
    """Replay the alerts of the `requested` or newest versions on the test clips that none of them trained on."""
    selected = [row for row in rows if row.version and row.version in _select_versions(rows, log, requested)]
    try:
        clip_count = len(read_unseen_clips("test"))
        bundles = [
            bundle
            for row in (selected if clip_count else ())
            if (bundle := _fetch_bundle(registry, row))
            and 2 * len(read_unseen_clips("test", bundle.info)) >= clip_count
        ]
        clips = read_unseen_clips("test", *(bundle.info for bundle in bundles))
        return {
            bundle.info.version: summarize_scores(
                score_clips(load_clip_detections(bundle, clips), get_alert_thresholds(bundle.info))
            )
            for bundle in (bundles if clips else ())
        }
    except (LookoutError, OSError, ValueError) as error:  # such as when another command is changing the data
        log_message(f"The models could not be scored on the test footage: {error}")
        return {}


def _select_versions(
    rows: Sequence[LeaderboardRow], log: PromotionLog, requested: Collection[int]
) -> Collection[int | None]:
    """Return the versions to score again. None stands for the runners-up."""
    versions = [row.version for row in rows if row.version]
    return requested or {log.champion_version, *versions[-MAX_COMPARED_VERSIONS:], None}


def group_by_test_set(rows: list[LeaderboardRow]) -> list[list[LeaderboardRow]]:
    """Group `rows`, with the common or else the newest test set first, and the best model first in each group."""
    groups: dict[str, list[LeaderboardRow]] = {}
    for row in sorted(rows, key=lambda row: (not row.reference, -(row.version or 0))):
        groups.setdefault(row.test_set, []).append(row)
    return [sorted(group, key=lambda row: -(row.scores["map50"] or 0)) for group in groups.values()]


def describe_test_set(group: list[LeaderboardRow]) -> str:
    """Return the title of a group of rows."""
    split, images = group[0].test_set.partition("/")[0], group[0].test_images
    return f"{'Common test' if group[0].reference else 'Test'} set {split}" + (f", {images:,} images" if images else "")


def _fetch_bundle(registry: Registry, row: LeaderboardRow) -> Bundle | None:
    """Return the row's bundle, or None if its files were pruned or never logged."""
    try:
        return registry.fetch_bundle(row.version) if row.version else registry.fetch_run_bundle(str(row.run_id))
    except LookoutError:
        return None


def _score_on_common_test_set(
    rows: Sequence[LeaderboardRow], bundles: Mapping[int, Bundle]
) -> dict[int, LeaderboardRow]:
    """Return new rows, by index, with scores on the scenes of today's test split that none of `bundles` trained on."""
    test_samples = read_samples(layout.get_manifest_path("test"))

    def select_samples(*bundles: Bundle) -> list[Sample]:
        return select_unseen_samples(
            test_samples, *(part for b in bundles for part in b.info.select_components(DETECTOR).values())
        )

    # A model that trained on most of today's test split, as after a resplit, would leave too little for the others.
    bundles = {
        index: bundle for index, bundle in bundles.items() if 2 * len(select_samples(bundle)) >= len(test_samples)
    }
    samples = select_samples(*bundles.values())
    if not (bundles and any(len(sample.ground_truth) for sample in samples)):
        return {}
    metrics, scene_scores, indices = [], [], list(bundles)
    for bundle in bundles.values():
        predictions, thresholds = load_predictions(bundle, samples), bundle.get_detector_info().thresholds
        metrics.append(score_detections(samples, predictions, thresholds))
        scene_scores.append(SceneScores(Matches.from_detections(samples, predictions, thresholds)))
    reference = max(range(len(indices)), key=lambda i: (rows[indices[i]].champion, metrics[i]["map50"]))
    test_set = f"{compute_digest(hash_splits('test'), *(sample.digest for sample in samples))[:8]}/{len(samples)}"
    paired_intervals, scored = compute_paired_intervals(scene_scores, reference), {}
    for index, values, by_scene, paired_interval in zip(indices, metrics, scene_scores, paired_intervals, strict=True):
        scores = {key: values.get(key) for key in SCORES}
        scores["map50_low"], scores["map50_high"] = compute_intervals(by_scene).get("map50", (None, None))
        delta = values["map50"] - metrics[reference]["map50"]
        scores |= dict(zip(DELTAS, (delta, *(paired_interval or (None, None))), strict=True))
        scored[index] = replace(
            rows[index],
            scores=scores,
            test_set=test_set,
            test_images=len(samples),
            reference=rows[indices[reference]].name,
        )
    return scored


def _log_comparison(registry: Registry, rows: Sequence[LeaderboardRow]) -> None:
    """Log each row's scores as `common_*` metrics of its run and model on the common dataset, unless they are there."""
    client, timestamp, runs = registry.client, get_timestamp_ms(), {}
    if not rows:
        return
    dataset_digest = rows[0].test_set.partition("/")[0]
    key = f"{dataset_digest} against {rows[0].reference}, {compute_digest(*(row.name for row in rows))[:8]}"
    dataset = Dataset(
        "common_test", dataset_digest, "local", json.dumps({"uri": str(layout.get_manifest_path("test"))})
    )
    for row in rows:
        run = registry.find_run(row.run_id)
        if run and run.info.lifecycle_stage == "active" and run.data.tags.get(_COMMON_TAG) != key:
            runs[run.info.run_id] = run
            links = {"model_id": row.model_id, "dataset_name": dataset.name, "dataset_digest": dataset_digest}
            scores = row.scores | {"images": row.test_images}
            metrics = [
                Metric(f"common_{name}", value, timestamp, 0, **links)
                for name, value in scores.items()
                if value is not None
            ]
            client.log_inputs(run.info.run_id, [DatasetInput(dataset)])
            client.log_batch(run.info.run_id, metrics)
    score_keys = dict.fromkeys(("map50", *DELTAS, *SCORES))  # MLflow's page shows about four columns without scrolling
    columns = ["model", *score_keys, "reference", "status", "date"]
    data = [[row.name, *map(row.scores.get, score_keys), row.reference, row.status, row.date] for row in rows]
    for run_id in runs:
        client.log_dict(run_id, {"columns": columns, "data": data}, "comparison.json")
        client.set_tag(run_id, "mlflow.loggedArtifacts", '[{"path": "comparison.json", "type": "table"}]')
        client.set_tag(run_id, _COMMON_TAG, key)


def _format_date(timestamp_ms: int) -> str:
    return datetime.fromtimestamp(timestamp_ms / 1000).astimezone().isoformat(timespec="seconds")


def _read_runners_up(registry: Registry) -> list[LeaderboardRow]:
    """Return the other models trained on the newest version's data. They lost on val, so they were never registered."""
    entries = registry.list_versions()
    if not (newest := entries and _find_run(registry, entries[-1])):
        return []
    same_data = " AND ".join(f"tags.{key} = '{newest.data.tags.get(key)}'" for key in ("data_hash", "test_hash"))
    runs = registry.client.search_runs([newest.info.experiment_id], f"{same_data} AND attributes.status = 'FINISHED'")
    latest = {run.data.tags.get("model"): run for run in reversed(runs) if "sweep" not in run.data.tags}
    registered = {entry.run_id for entry in entries}
    return [
        LeaderboardRow.from_metrics(
            None,
            run.data.metrics,
            run.data.tags,
            "lost on val",
            date=_format_date(run.info.start_time),
            run_id=run.info.run_id,
            model_id=next((output.model_id for output in (run.outputs.model_outputs if run.outputs else ())), None),
        )
        for model, run in latest.items()
        if run.info.run_id not in registered
        and model != newest.data.tags.get("model")
        and "test_map50" in run.data.metrics
    ]


def _read_row(registry: Registry, entry: ModelVersion, log: PromotionLog) -> LeaderboardRow:
    if run := _find_run(registry, entry):  # which is quicker to get than a bundle
        metrics, tags = run.data.metrics, run.data.tags | entry.tags
    else:
        copy = layout.REGISTERED / str(entry.version)
        metrics, tags = Bundle.open(copy).info.metrics if registry.has_local_copy(entry) else {}, entry.tags
    version, gate = int(entry.version), load_decision(entry)
    return LeaderboardRow.from_metrics(
        version,
        metrics,
        tags,
        _get_status(entry, log, gate),
        version == log.champion_version,
        gate,
        date=_format_date(entry.creation_timestamp),
        run_id=entry.run_id,
        model_id=entry.model_id or str(entry.source).rpartition("/")[2],
    )


def _find_run(registry: Registry, entry: ModelVersion) -> Run | None:
    """Return the run with the version's metrics, or None if it was carried over or its run was deleted."""
    run = registry.find_run(entry.run_id)
    return run if run and "test_map50" in run.data.metrics else None


def _get_status(entry: ModelVersion, log: PromotionLog, gate: Decision | None) -> str:
    records = [record for record in log.records if record.source_uri == entry.source]
    if not records:
        return "refused" if gate and not gate.promote else "not promoted"
    if records[-1] is log.champion:
        return "champion, by hand" if any(record.how == "override" for record in records) else "champion"
    was_rolled_back = log.records[log.records.index(records[-1]) + 1].how == "rollback" or "rolled_back" in entry.tags
    return "rolled back" if was_rolled_back else "former champion"
