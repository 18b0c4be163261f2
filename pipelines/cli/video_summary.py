"""The summary of `lookout detect VIDEO`: the time spans in which each class was detected."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fire_core.vision.detections import CLASS_NAMES

MAX_GAP_SECONDS = 2  # a detector misses single frames of a plume, which does not end its span


@dataclass
class _Span:
    label: str
    start_time: float
    end_time: float = 0
    last_frame_index: int = 0
    frame_count: int = 0
    best_score: float = -1
    best_time: float = 0

    def format_text(self) -> str:
        best = f"{self.best_score:.2f} at {_format_time(self.best_time)}"
        if self.frame_count == 1:
            return f"{self.label} in one frame, {best}"
        times = f"from {_format_time(self.start_time)} to {_format_time(self.end_time)}"
        return f"{self.label} {times}, in {self.frame_count:,} frames, best {best}"


@dataclass
class VideoSummary:
    """Collects one video's detections, frame by frame."""

    name: str
    is_complete: bool = False  # whether the whole file was decoded
    _frame_count: int = 0
    _duration: float = 0
    _spans: list[_Span] = field(default_factory=list)
    _latest_spans: dict[str, _Span] = field(default_factory=dict)  # by label

    def add_frame(self, seconds: float, detections: Iterable[Mapping[str, Any]]) -> None:
        """Add the next frame, with the `detections` of its JSON report."""
        self._frame_count, self._duration = self._frame_count + 1, seconds
        best_scores = {box["label"]: box["score"] for box in sorted(detections, key=lambda box: box["score"])}
        for label, score in best_scores.items():
            span = self._latest_spans.get(label)
            # Consecutive frames share a span however far apart they are, as in a time-lapse.
            if not span or (
                seconds - span.end_time > MAX_GAP_SECONDS and self._frame_count > span.last_frame_index + 1
            ):
                self._spans.append(span := _Span(label, seconds))
                self._latest_spans[label] = span
            span.end_time, span.last_frame_index, span.frame_count = seconds, self._frame_count, span.frame_count + 1
            if score > span.best_score:
                span.best_score, span.best_time = score, seconds

    def format_lines(self) -> list[str]:
        """Return a heading and a line for each span, in order of their starts; nothing if no frame was decoded."""
        if not self._frame_count:
            return []
        heading = f"Summary of {self.name} ({self._frame_count:,} frames, {_format_time(self._duration)}"
        heading += "):" if self.is_complete else "; the rest could not be processed):"
        lines = [span.format_text() for span in self._spans]
        if absent_labels := [label for label in CLASS_NAMES if label not in self._latest_spans]:
            lines.append(f"no {' or '.join(absent_labels)} seen")
        return [heading, *(f"  {line}" for line in lines)]


def _format_time(seconds: float) -> str:
    minutes, tenths = divmod(round(max(0, seconds) * 10), 600)
    return f"{minutes}:{tenths / 10:04.1f}"
