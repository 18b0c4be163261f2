"""Webhook notifications. Each compares a current state with the last one sent, so a failed delivery is repeated."""

import os
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fire_core.errors import LookoutError
from fire_core.logs import log_message
from fire_core.webhook import post_json
from pipelines.workspace import layout
from pipelines.workspace.errors import describe_error
from pipelines.workspace.files import read_json, read_linked_version, write_json

if TYPE_CHECKING:
    from pipelines.orchestration.outcome import Outcome

WEBHOOK_VARIABLE = "LOOKOUT_SCHEDULE_WEBHOOK"

_SENT_FILE = layout.STATE / "notices.json"  # the last state sent, by topic

# For each event that lasts: the key that names its subject, and the event and text that report its end.
_CONDITIONS = {
    "source_missing": ("source", "source_recovered", "Source {} is no longer missing."),
    "unlabelled_images": ("source", "labels_recovered", "Source {} no longer has unlabelled images."),
    "camera_drift": ("camera", "camera_recovered", "Camera {} is no longer drifting."),
}


def mark_history_notified() -> None:
    """Suppress the notifications of a champion and of data changes that predate the workspace's first schedule."""
    from pipelines.orchestration.data_changes import find_newest_diff_file

    if not _SENT_FILE.exists() and (version := read_linked_version()):
        diff_file = find_newest_diff_file()
        states = {"promoted": version, "data_changed": diff_file and diff_file.name}
        write_json(_SENT_FILE, states)


def notify_outcome(outcome: Outcome) -> None:
    """Send what is new in `outcome`. The data's counts go with the decision, or alone if there is no new decision."""
    champion, candidate, decision = outcome.champion, outcome.candidate.info, outcome.decision
    if champion and (record := champion.record).version:
        notify_promotion(record.version, record.name, record.how, record.reason)
    if decision and not decision.promote and candidate.version:
        notify_refusal(candidate.version, candidate.name, decision.reason)
    _notify_with_data_counts({}, "data_changed", "")
    notify_conditions("source_missing", outcome.data.describe_missing_sources())
    notify_conditions("unlabelled_images", outcome.data.describe_unlabelled_images())


def notify_promotion(version: int, name: str, how: str, reason: str) -> None:
    """Send `promoted`, once for each change of champion."""
    text = f"{name} is the champion now ({how}): {reason}."
    _notify_with_data_counts({"promoted": version}, "promoted", text, version=version, reason=reason)


def notify_refusal(version: int, name: str, reason: str) -> None:
    """Send `refused`, once for each version."""
    text = f"Did not promote {name}, because {reason}."
    _notify_with_data_counts({"refused": version}, "refused", text, version=version, reason=reason)


def notify_failure(reason: str) -> None:
    """Send `failed`, unless the last failure had the same `reason` apart from numbers, such as a port."""
    error_key = "".join(character for character in reason if not character.isdigit())
    _send({"failed": error_key}, "failed", f"Retraining failed: {reason}", reason=reason)


def notify_recovery() -> None:
    """Send `recovered` if the last run failed."""
    _send({"failed": None}, "recovered", "Retraining works again.")


def notify_drift() -> None:
    """Send `camera_drift` for each camera that has started to drift, and report those that have recovered."""
    from pipelines.workspace.drift import assess_cameras

    try:
        cameras = assess_cameras()
    except LookoutError as error:
        log_message(f"Could not check the cameras for drift: {describe_error(error)}")
        return
    drifts = [drift for drift in cameras if drift.is_drifting]
    texts = {drift.camera: f"Camera {drift.camera} has drifted: {drift.describe()}." for drift in drifts}
    for text in texts.values():
        log_message(text)
    notify_conditions("camera_drift", texts)


def notify_conditions(event: str, texts: Mapping[str, str]) -> None:
    """Send `event` once for each subject in `texts`, and its end for each earlier subject that is not in `texts`."""
    subject_key, end_event, end_text = _CONDITIONS[event]
    for subject, text in texts.items():
        _send({f"{event}:{subject}": True}, event, text, **{subject_key: subject})
    for topic in read_json(_SENT_FILE):
        topic_event, _, subject = topic.partition(":")
        if topic_event == event and subject not in texts:
            _send({topic: None}, end_event, end_text.format(subject), **{subject_key: subject})


def _notify_with_data_counts(states: dict[str, object], event: str, text: str, **details: Any) -> None:
    """Send `event` with the counts of the newest data diff, if they were not sent yet."""
    from fire_core.data.inventory import DataDiff
    from pipelines.orchestration.data_changes import find_newest_diff_file

    if states and _is_sent(states):
        return
    diff, diff_file = DataDiff(), find_newest_diff_file()
    if diff_file and not _is_sent(diff_state := {"data_changed": diff_file.name}):
        diff = DataDiff.model_validate_json(diff_file.read_bytes())
        states, text = states | diff_state, f"{text} Data changes: {diff.describe()}.".lstrip()
    _send(states, event, text, data=diff.count_changes(), **details)


def _is_sent(states: Mapping[str, object]) -> bool:
    sent_states = read_json(_SENT_FILE)
    return all(sent_states.get(topic) == state for topic, state in states.items())


def _send(states: Mapping[str, object], event: str, text: str, **details: Any) -> None:
    """Post a message and record `states`, by topic, unless all of them were already sent."""
    url = os.environ.get(WEBHOOK_VARIABLE)
    if not url or _is_sent(states):
        return
    workspace, now = Path.cwd().name, datetime.now().astimezone().isoformat(timespec="seconds")
    try:
        post_json(url, {"event": event, "text": f"{workspace}: {text}", "workspace": workspace, "time": now} | details)
        sent_states = read_json(_SENT_FILE) | dict(states)
        write_json(_SENT_FILE, {topic: state for topic, state in sent_states.items() if state is not None})
    except (LookoutError, OSError) as error:
        log_message(f"The next run sends this notification again: {error}")
