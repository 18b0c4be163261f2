"""The alert rule: which detections are confirmed, and which of those start a new event. It reads no pixels."""

import uuid
from collections import deque
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fire_core.inference.bundle import CHANGE, DETECTOR
from fire_core.vision.detections import CLASS_NAMES, Detections, compute_pairwise_iou
from fire_core.vision.views import MAX_VIEW_COUNT, Transition
from fire_core.watching.settings import AlertSettings

Boxes = NDArray[np.float32]  # (N, 4) xyxy in fractions of the frame, padded by BOX_PADDING
Mask = NDArray[np.bool_]

# With padding, a tiny plume on a swaying mast still overlaps itself, and flames intersect the smoke above them.
BOX_PADDING = 0.01
# A plume may grow tenfold between two samples and still match. A box over the whole sky matches no small box in it.
CONFIRMATION_IOU = 0.1
# A box continues a region if their IoU, or the fraction of the region inside the box, reaches these. An inactive region
# may be a false positive that has ended, so it needs a closer match: a second alert costs less than a hidden fire.
_ACTIVE_IOU, _INACTIVE_IOU = 0.3, 0.5
_INACTIVE_COVERAGE = 0.7
_SAME_REGION_IOU = 0.8
_MIN_COVERAGE = 0.5  # fraction of one box that lies inside another
_ACTIVE_SECONDS = 120
_MAX_REGION_COUNT = 1000
_MAX_TRACKER_COUNT = 4 * MAX_VIEW_COUNT  # a preset outlasts many views that were seen once, between two presets

# A gap between two samples is an outage if it exceeds _OUTAGE_FACTOR usual gaps, clamped to these limits in seconds.
_OUTAGE_FACTOR = 2.5
MIN_OUTAGE_SECONDS, MAX_OUTAGE_SECONDS = 20 * 60, 6 * 3600

_SMOKE_ID = CLASS_NAMES.index("smoke")


@dataclass(frozen=True, eq=False)
class Observation:
    """The model's output for one sampled frame, with everything else that the alert rule needs."""

    time: float
    size_wh: tuple[int, int]
    detections: Detections  # the detector's
    image_id: int  # equal for repeats of one image
    view_id: int = 0
    view_name: str | None = None
    transition: Transition = "same"
    is_stationary: bool = True
    changes: Detections = field(default_factory=Detections.from_arrays)  # the change model's, which it has confirmed

    def apply_thresholds(self, thresholds: Mapping[str, float]) -> Self:
        """Return this observation without the boxes below `thresholds`, by class name or CHANGE, or without a key."""
        minimums = np.array([thresholds.get(key, np.inf) for key in (*CLASS_NAMES, CHANGE)], np.float32)
        return replace(
            self,
            detections=self.detections[self.detections.scores >= minimums[self.detections.class_ids]],
            changes=self.changes[self.changes.scores >= minimums[-1]],
        )


class Event(NamedTuple):
    """The start of an event."""

    component: str  # DETECTOR or CHANGE
    detection: Detections  # exactly one box
    key: str = ""  # identifies it in `assign_boxes`


@dataclass(eq=False)
class _Sample:
    time: float
    boxes: Boxes  # the detector's
    has_event: Mask  # which boxes belonged to an open event
    image_id: int
    is_inherited: bool = False


@dataclass(eq=False)
class _Region:
    """A box at which an open event was confirmed."""

    box: NDArray[np.float32]
    is_smoke: bool
    is_change: bool
    event_start_time: float
    first_seen_time: float
    last_seen_time: float
    event_key: str
    is_inherited: bool = False


class CameraTracker:
    """Applies the alert rule to one camera, with a separate EventTracker for each of its views."""

    def __init__(self, settings: AlertSettings) -> None:
        self._settings = settings
        self._trackers: dict[int, EventTracker] = {}  # least recently seen first
        self._previous_time: float | None = None
        self._elapsed_seconds = 0.0

    def process_observation(self, observation: Observation) -> list[Event]:
        """Return the events that `observation` starts. Its boxes are those above the alert thresholds."""
        if self._previous_time is not None:  # a backward step of the wall clock counts as zero
            self._elapsed_seconds += max(0, observation.time - self._previous_time)
        self._previous_time = observation.time
        return self._select_tracker(observation).process_observation(replace(observation, time=self._elapsed_seconds))

    def has_open_event(self, view_id: int) -> bool:
        """Return whether an event is open in a view that has been observed."""
        return self._trackers[view_id].has_open_event

    def assign_boxes(self, observation: Observation) -> dict[str, Detections]:
        """Return the boxes of `observation`, the latest, for the key of each open event of its view."""
        return self._trackers[observation.view_id].assign_boxes(observation)

    def dump_view(self, view_id: int) -> list[dict[str, Any]]:
        """Return a view's open events as JSON data."""
        return self._trackers[view_id].dump_regions() if view_id in self._trackers else []

    def restore_view(self, view_id: int, regions: list[dict[str, Any]], downtime: float) -> None:
        """Resume, before a view's first observation, the events that `dump_view` returned `downtime` seconds ago."""
        if regions:
            # Last in the dictionary is the previous view, from which a moving camera inherits.
            self._trackers = {view_id: EventTracker(self._settings)} | self._trackers
            self._trackers[view_id].restore_regions(regions, self._elapsed_seconds, downtime)

    def _select_tracker(self, observation: Observation) -> "EventTracker":
        tracker = self._trackers.pop(observation.view_id, None) or EventTracker(self._settings)
        if observation.transition == "motion" and self._trackers:
            tracker.inherit_state(next(reversed(self._trackers.values())))
        self._trackers[observation.view_id] = tracker
        if observation.transition == "return":
            for view_tracker in self._trackers.values():
                view_tracker.discard_inherited_state()
        if len(self._trackers) > _MAX_TRACKER_COUNT:
            del self._trackers[next(iter(self._trackers))]
        return tracker


class EventTracker:
    """The confirmation window and the open events of one view. Times are seconds and never decrease."""

    def __init__(self, settings: AlertSettings) -> None:
        self._settings = settings
        self._samples: deque[_Sample] = deque(maxlen=settings.window)
        self._regions: list[_Region] = []

    @property
    def has_open_event(self) -> bool:
        return bool(self._regions)

    def process_observation(self, observation: Observation) -> list[Event]:
        """Add one sampled frame, and return the events that it starts, each with its best box."""
        time, detections, changes = observation.time, observation.detections, observation.changes
        if self._samples and time - self._samples[-1].time > MAX_OUTAGE_SECONDS:
            self._samples.clear()
            self._regions.clear()
        if any(sample.image_id == observation.image_id and len(sample.boxes) for sample in self._samples):
            if not len(changes):
                return []
            detections = detections[:0]
        if not (len(detections) or len(changes)):  # most frames
            self._samples.append(_Sample(time, detections.xyxy, np.zeros(0, bool), observation.image_id))
            self._expire_regions()
            return []

        parts = [part[np.argsort(-part.scores, kind="stable")] for part in (detections, changes)]
        boxes, count = _pad_boxes(np.concatenate([part.xyxy for part in parts]), observation.size_wh), len(detections)
        self._samples.append(_Sample(time, boxes[:count], np.zeros(count, bool), observation.image_id))
        is_smoke = np.concatenate([part.class_ids for part in parts]) == _SMOKE_ID
        keys = self._update_events(boxes, is_smoke, is_change=np.arange(len(boxes)) >= count)
        return [
            Event(DETECTOR, parts[0][index : index + 1], key)
            if index < count
            else Event(CHANGE, parts[1][index - count : index - count + 1], key)
            for index, key in keys.items()
        ]

    def assign_boxes(self, observation: Observation) -> dict[str, Detections]:
        """Return, for the key of each open event, the boxes of `observation` that match one of its regions best."""
        if not self._regions:
            return {}
        parts = [(part.xyxy, part.class_ids, part.scores) for part in (observation.detections, observation.changes)]
        detections = Detections(*map(np.concatenate, zip(*parts, strict=True)))
        ious = compute_pairwise_iou(_pad_boxes(detections.xyxy, observation.size_wh), self._get_region_boxes())
        keys = np.array([region.event_key for region in self._regions])
        return {
            key: detections[(keys[ious.argmax(1)] == key) & (ious.max(1) >= _ACTIVE_IOU)] for key in set(keys.tolist())
        }

    def dump_regions(self) -> list[dict[str, Any]]:
        """Return the regions as JSON data, with their times relative to the latest sample."""
        regions = (_shift_times(region, -self._samples[-1].time) for region in self._regions)
        return [{key: np.asarray(value).tolist() for key, value in asdict(region).items()} for region in regions]

    def restore_regions(self, regions: list[dict[str, Any]], now: float, downtime: float) -> None:
        """Resume the result of `dump_regions` at the time `now`."""
        # The change model needs minutes to confirm a plume again, so the downtime uses up at most half of `quiet`.
        last_time = now - min(downtime, self._settings.quiet / 2)
        for fields in regions:
            region = _shift_times(replace(_Region(**fields), box=np.array(fields["box"], np.float32)), now - downtime)
            self._regions.append(replace(region, last_seen_time=last_time + fields["last_seen_time"]))
        # As after an outage, the regions stay for a whole window.
        first_time = min(region.last_seen_time for region in self._regions)
        for _ in range(self._settings.window):
            self._samples.append(_Sample(first_time, np.zeros((0, 4), np.float32), np.zeros(0, bool), -1))

    def inherit_state(self, other: Self) -> None:
        """Continue the window and events of `other`, the previous view of a camera that appears to be moving."""
        self._samples.extend(replace(sample, is_inherited=True) for sample in other._samples)
        self._regions = [replace(region, is_inherited=True) for region in other._regions]

    def discard_inherited_state(self) -> None:
        """Undo `inherit_state`, once the camera turns out to be touring."""
        self._samples = deque((sample for sample in self._samples if not sample.is_inherited), self._settings.window)
        self._regions = [region for region in self._regions if not region.is_inherited]

    def _update_events(self, boxes: Boxes, is_smoke: Mask, is_change: Mask) -> dict[int, str]:
        """Apply the latest frame's `boxes` to the open events. Return each new event's key, by its best box's index."""
        window, agree = self._get_window(), self._settings.agree
        latest = window[-1]
        match_counts = np.where(is_change, agree, _count_matches(boxes, [sample.boxes for sample in window]))
        # An isolated detection refreshes nothing, or a sporadic false positive would keep its event open for ever.
        self._refresh_regions(latest.time, boxes[match_counts >= min(2, agree)])
        self._expire_regions()

        has_event = self._match_regions(boxes, is_smoke, is_change)
        latest.has_event = has_event[~is_change]
        # The boxes of an open event must not confirm a stray box beside it as a second event.
        unassigned_counts = _count_matches(boxes, [sample.boxes[~sample.has_event] for sample in window])
        is_new = ~has_event & (is_change | (unassigned_counts >= agree))
        has_event |= is_new
        latest.has_event = has_event[~is_change]
        is_region = (match_counts >= agree) & has_event
        leaders = _find_group_leaders(boxes, is_new)
        keys = {index: uuid.uuid4().hex for index in np.unique(leaders[is_new]).tolist()}
        new_keys = [keys.get(index) for index in leaders[is_region].tolist()]
        self._add_regions(latest.time, boxes[is_region], is_smoke[is_region], is_change[is_region], new_keys)
        return keys

    def _get_window(self) -> list[_Sample]:
        """Return the samples since the last outage."""
        samples = list(self._samples)
        gaps = [later.time - earlier.time for earlier, later in pairwise(samples)]
        # A gap is usual once it has occurred twice: a touring camera alternates short and long gaps.
        usual_gap = max([self._settings.interval, *sorted(gaps)[:-1]])
        max_gap = max(MIN_OUTAGE_SECONDS, _OUTAGE_FACTOR * usual_gap)
        return samples[max((index for index, gap in enumerate(gaps, 1) if gap > max_gap), default=0) :]

    def _was_seen_within(self, region: _Region, seconds: float) -> bool:
        """Return whether `region` was seen in the last `seconds` or in the stored samples, which span outages."""
        return region.last_seen_time >= min(self._samples[-1].time - seconds, self._samples[0].time)

    def _expire_regions(self) -> None:
        self._regions = [region for region in self._regions if self._was_seen_within(region, self._settings.quiet)]

    def _get_region_boxes(self) -> Boxes:
        return np.array([region.box for region in self._regions], np.float32).reshape(-1, 4)

    def _refresh_regions(self, time: float, boxes: Boxes) -> None:
        for index in np.flatnonzero(self._match_by_iou(boxes).any(0)):
            self._regions[index].last_seen_time = time

    def _get_active_mask(self) -> Mask:
        return np.array([self._was_seen_within(region, _ACTIVE_SECONDS) for region in self._regions], bool)

    def _match_by_iou(self, boxes: Boxes) -> Mask:
        """Return (N, regions): whether each of `boxes` is at the same position as each region."""
        min_ious = np.where(self._get_active_mask(), _ACTIVE_IOU, _INACTIVE_IOU)
        return np.asarray(compute_pairwise_iou(boxes, self._get_region_boxes()) >= min_ious)

    def _match_regions(self, boxes: Boxes, is_smoke: Mask, is_change: Mask) -> Mask:
        """Mark the `boxes` that belong to an open event."""
        region_boxes = self._get_region_boxes()
        is_smoke_region = np.array([region.is_smoke for region in self._regions], bool)
        is_active = self._get_active_mask()
        ages = self._samples[-1].time - np.array([region.first_seen_time for region in self._regions])
        # A fire keeps adding regions as it changes. A constant false positive does not, and absorbs no adjacent box.
        is_part = _match_parts(boxes, is_smoke, region_boxes, is_smoke_region) & (
            (ages <= self._settings.quiet) | (_compute_coverage(boxes, region_boxes) >= _MIN_COVERAGE)
        )
        # An inactive region may be a false positive too. It absorbs only the same box, or one that has grown from it.
        matches_region = (
            self._match_by_iou(boxes)
            | (np.where(is_active, _MIN_COVERAGE, _INACTIVE_COVERAGE) <= _compute_coverage(region_boxes, boxes).T)
            | (is_part & is_active)
        )
        # The change model boxes only the parts of a plume that have changed, so touching is enough. A detector's event
        # that is older than `quiet` may be a constant false positive, which must not hide an ignition inside it.
        is_change_region = np.array([region.is_change for region in self._regions], bool)
        event_ages = self._samples[-1].time - np.array([region.event_start_time for region in self._regions])
        is_linked = is_change_region | (is_change[:, None] & (event_ages <= self._settings.quiet))
        return np.asarray((matches_region | (is_linked & (compute_pairwise_iou(boxes, region_boxes) > 0))).any(1))

    def _add_regions(
        self, time: float, boxes: Boxes, is_smoke: Mask, is_change: Mask, new_keys: list[str | None]
    ) -> None:
        regions, ious = self._regions[:], compute_pairwise_iou(boxes, self._get_region_boxes())
        for i in np.flatnonzero(~(ious > _SAME_REGION_IOU).any(1)):
            neighbours = [regions[index] for index in np.flatnonzero(ious[i])]
            start_time = max((region.event_start_time for region in neighbours if not new_keys[i]), default=time)
            # A box that an inherited event absorbed has raised no alert in this view, so it is inherited too.
            is_inherited = any(region.is_inherited for region in neighbours)
            key = new_keys[i] or regions[ious[i].argmax()].event_key
            self._regions.append(
                _Region(boxes[i], is_smoke[i], is_change[i], start_time, time, time, key, is_inherited)
            )
        self._regions = sorted(self._regions, key=lambda region: region.last_seen_time)[-_MAX_REGION_COUNT:]


def _count_matches(boxes: Boxes, boxes_by_sample: list[Boxes]) -> NDArray[np.int64]:
    """Return, for each of `boxes`, the number of samples with a box that reaches CONFIRMATION_IOU with it."""
    return np.sum(
        [(compute_pairwise_iou(boxes, others) >= CONFIRMATION_IOU).any(1) for others in boxes_by_sample], axis=0
    )


def _find_group_leaders(boxes: Boxes, is_candidate: Mask) -> NDArray[np.int64]:
    """Return, for each candidate, the index of the first in its group of intersecting candidates, and else -1."""
    leaders, intersects = np.full(len(boxes), -1), (compute_pairwise_iou(boxes, boxes) > 0) & is_candidate[:, None]
    while (is_remaining := is_candidate & (leaders < 0)).any():
        index = is_remaining.argmax()
        leaders[_expand_group(np.arange(len(boxes)) == index, intersects)] = index
    return leaders


def _pad_boxes(xyxy: NDArray[np.float32], size_wh: tuple[int, int]) -> Boxes:
    return np.asarray(xyxy / np.tile(size_wh, 2) + BOX_PADDING * np.array([-1, -1, 1, 1]), np.float32)


def _shift_times(region: _Region, seconds: float) -> _Region:
    return replace(
        region,
        event_start_time=region.event_start_time + seconds,
        first_seen_time=region.first_seen_time + seconds,
        last_seen_time=region.last_seen_time + seconds,
    )


def _match_parts(boxes: Boxes, is_smoke: Mask, other_boxes: Boxes, is_other_smoke: Mask) -> Mask:
    """Return (N, M): whether each of `boxes` is part of the same fire as each of `other_boxes`."""
    coverage = np.maximum(_compute_coverage(boxes, other_boxes), _compute_coverage(other_boxes, boxes).T)
    # Flames join whatever they intersect. Smoke beside other smoke is a separate plume.
    is_part = np.where(is_smoke[:, None] & is_other_smoke, coverage >= _MIN_COVERAGE, coverage > 0)
    # A fog bank must not absorb a small plume in front of it.
    is_small_plume = is_smoke[:, None] & (
        _compute_areas(boxes)[:, None] < CONFIRMATION_IOU * _compute_areas(other_boxes)
    )
    return np.asarray(is_part & ~is_small_plume)


def _expand_group(is_member: Mask, is_linked: Mask) -> Mask:
    """Return `is_member` extended by every box that reaches a member through the (N, N) matrix `is_linked`."""
    expanded = is_member | is_linked[:, is_member].any(1)
    return expanded if (expanded == is_member).all() else _expand_group(expanded, is_linked)


def _compute_coverage(boxes: Boxes, other_boxes: Boxes) -> NDArray[np.float32]:
    """Return (N, M): the fraction of each of `boxes` that lies inside each of `other_boxes`."""
    iou, areas = compute_pairwise_iou(boxes, other_boxes), _compute_areas(boxes)[:, None]
    return np.asarray(iou / (1 + iou) * (areas + _compute_areas(other_boxes)) / areas)


def _compute_areas(boxes: Boxes) -> NDArray[np.float32]:
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).prod(1))
