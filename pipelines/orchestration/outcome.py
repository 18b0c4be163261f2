"""The outcome of a run, and its presentation as text, tables and JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pipelines.orchestration.data_changes import DataChanges
from pipelines.output import format_number, print_line, print_table
from pipelines.promotion.promote import PromotionResult
from pipelines.tracking.trained_model import TrainedModel

Table = tuple[Sequence[str], Sequence[Sequence[str]]]  # a header and rows

_DETECTOR_COLUMNS = {  # the metric and its decimals, by heading
    "val mAP50": ("val_map50", 3),
    "test mAP50": ("test_map50", 3),
    "test mAP50-95": ("test_map50_95", 3),
    "precision": ("test_precision", 3),
    "recall": ("test_recall", 3),
    "false alarms at 90% recall": ("test_false_alarms_at_90_recall", 3),
    "FPS": ("test_fps", 0),
}
_CHANGE_COLUMNS = {
    "test fires": ("test_fires", 0),
    "within 5 min": ("test_detected_within_300", 0),
    "10 min": ("test_detected_within_600", 0),
    "30 min": ("test_detected_within_1800", 0),
    "false alerts": ("test_false_alerts", 0),
    "camera-days": ("test_camera_days", 2),
}


@dataclass(frozen=True)
class Outcome(PromotionResult):
    """What a run reproduced, trained and decided."""

    reproduced: list[str]  # the stages that were stale
    skipped: dict[str, str]  # the reason, by model
    results: list[TrainedModel]
    data: DataChanges

    @property
    def promoted(self) -> bool:
        return self.decision is not None and self.decision.promote

    @property
    def changed(self) -> bool:
        return bool(self.reproduced or self.registered or self.promoted or self.data.diff.sources)

    @property
    def summary(self) -> str:
        """The end of the flow run's name. It names a version only if this run registered or promoted it."""
        if self.promoted or (self.registered and self.decision):
            text = f"{'promoted' if self.promoted else 'refused'} {self.candidate.info.name}"
        else:
            text = "no new model" if self.changed else "nothing changed"
        return ", ".join([text, *(f"source {name} missing" for name in self.data.missing_sources)])

    def to_json(self) -> dict[str, Any]:
        """Return the output of `lookout run --json`."""
        return {
            "stages": self.reproduced,
            "skipped": self.skipped,
            "too_slow": self.too_slow,
            "data": self.data.diff.count_changes(),
            "missing_sources": list(self.data.missing_sources),
            "unlabelled": dict(self.data.inventory.count_unlabelled()),
            "models": {result.model: result.scores for result in self.results},
            "demo": self.candidate.info.demo,
            "candidate": self.candidate.info.version,
            "registered": self.registered,
            "promoted": self.promoted,
            "reason": self.decision.reason if self.decision else "it is the champion already",
            "figures": self.decision.figures if self.decision else {},
            "champion": self.champion and self.champion.record.version,
            "bento": self.champion and self.champion.bento,
        }

    def format_model_tables(self) -> list[Table]:
        """Return a table of scores for the detectors and one for the change model, where they exist."""
        tables: list[Table] = []
        for is_detector, columns in ((True, _DETECTOR_COLUMNS), (False, _CHANGE_COLUMNS)):
            rows = [
                [model.name, *(format_number(model.metrics.get(key), digits) for key, digits in columns.values())]
                for model in self.results
                if model.is_detector == is_detector
            ]
            if rows:
                tables.append((["model", *columns], rows))
        return tables

    def format_gate_table(self) -> Table:
        """Return a row for each of the gate's checks, if it made any."""
        return self.decision.format_table() if self.decision else ([], [])

    def describe_decision(self) -> list[str]:
        """Return a sentence for each model that was skipped, refused or promoted."""
        lines = [f"Left out {model}: {reason}" for model, reason in self.skipped.items()]
        if not self.changed:
            lines.append("Nothing has changed.")
        lines += [f"Did not promote {name}, because {reason}." for name, reason in self.too_slow.items()]
        name, decision = self.candidate.info.name, self.decision
        rank = "next best" if self.too_slow and not (decision and decision.is_too_slow) else "best"
        if decision is None:
            return [*lines, f"The {rank} on val is {name}, which is the champion already."]
        verb = "Promoted" if decision.promote else "Did not promote"
        return [*lines, f"{verb} {name}, the {rank} on val, because {decision.reason}."]

    def describe_champion(self) -> str:
        """Return a sentence that names the champion and its bento."""
        if self.champion is None:
            return "There is no champion yet."
        return f"Champion: {self.champion.record.name}, in the bento {self.champion.bento}."


def print_outcome(outcome: Outcome) -> None:
    """Print the summary that ends a manual or scheduled run."""
    print_line()
    for table in outcome.format_model_tables():
        print_table(*table)
        print_line()
    for line in (*outcome.data.describe(), *outcome.describe_decision()):
        print_line(line)
    header, rows = outcome.format_gate_table()
    if rows:
        print_line()
        print_table(header, rows)
        print_line()
    print_line(outcome.describe_champion())
