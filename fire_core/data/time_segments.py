"""Divide one camera's images into days or time segments, for when there are too few cameras to split by."""

from bisect import bisect_right
from collections import defaultdict
from itertools import groupby

import numpy as np

from fire_core.data.filenames import get_group_keys, get_natural_sort_key, parse_counter, parse_date
from fire_core.data.ledger import LedgerEntry
from fire_core.data.similarity import get_mirror_invariants, stack_signatures

SEGMENT_COUNT = 10  # small, since the frames on either side of a boundary are near-duplicates


class Timeline:
    """The assigned images of a camera that spans splits, in name order."""

    def __init__(self, entries: list[LedgerEntry]) -> None:
        self.entries = sorted(entries, key=lambda entry: get_natural_sort_key(entry.name))
        self._order = [get_natural_sort_key(entry.name) for entry in self.entries]

    def find_neighbour(self, entry: LedgerEntry) -> LedgerEntry | None:
        """Return an assigned image of the same day or, without dates, of the segment that contains `entry`."""
        order = get_natural_sort_key(entry.name)
        position = bisect_right(self._order, order)
        adjacent = self.entries[max(position - 1, 0) : position + 1]
        if day := parse_date(entry.name):
            return next((other for other in adjacent if parse_date(other.name) == day), None)
        if position and self._order[position - 1] == order:
            return adjacent[0]
        return (
            adjacent[0]
            if len(adjacent) == 2 and len({_get_series(other.name) for other in (entry, *adjacent)}) == 1
            else None
        )


def split_by_day(entries: list[LedgerEntry], assigned_count: int = 0) -> list[list[LedgerEntry]]:
    """Group `entries` by date. Those with no date are divided into time segments."""
    days = defaultdict(list)
    for entry in entries:
        days[parse_date(entry.name)].append(entry)
    return [*split_by_time(days.pop(None, []), assigned_count), *days.values()]


def split_by_time(entries: list[LedgerEntry], assigned_count: int = 0) -> list[list[LedgerEntry]]:
    """Return runs of consecutive `entries`, sized to divide them and `assigned_count` others into SEGMENT_COUNT."""
    segments: list[list[LedgerEntry]] = []
    entry_count = 0
    for copies in _group_by_time(entries):
        if entry_count >= len(segments) * (len(entries) + assigned_count) / SEGMENT_COUNT:
            segments.append([])
        segments[-1] += copies
        entry_count += len(copies)
    return segments


def _get_series(name: str) -> str:
    return counter[0] if (counter := parse_counter(name)) else name


def _group_by_time(entries: list[LedgerEntry]) -> list[list[LedgerEntry]]:
    """Return `entries` in time order, with the copies of an image in one list."""
    names = [entry.name for entry in entries]
    series = set(map(_get_series, names))
    if len(series) <= max(1, len(names) // 2) or all(parse_date(name) or get_group_keys(name, None) for name in names):
        ordered = sorted(entries, key=lambda entry: get_natural_sort_key(entry.name))
        return [list(copies) for _, copies in groupby(ordered, key=lambda entry: get_natural_sort_key(entry.name))]
    # Hashed names give no order, but illumination and smoke change mostly along the first principal component.
    points = get_mirror_invariants(stack_signatures([entry.signature for entry in entries])).astype(np.float64)
    points -= points.mean(0)
    direction = np.linalg.eigh(points.T @ points)[1][:, -1]
    return [[entries[index]] for index in np.argsort(points @ direction, kind="stable")]
