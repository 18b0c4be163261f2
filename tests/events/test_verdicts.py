"""Verdicts as training data: from the store, through the source's copy, to the clips of the train split."""

from contextlib import closing
from pathlib import Path

import pytest

from fire_core.data.footage import read_clips
from fire_core.data.merge import merge_sources
from fire_core.data.split import SplitSettings, split_merged
from fire_core.events.store import EventStore
from fire_core.vision.images import write_image
from fire_core.watching.recorder import FootageArchive
from pipelines.config.transaction import ConfigChanges, configure_workspace
from pipelines.workspace import layout
from tests.events.factories import START, watch_frames
from tests.watching.landscapes import add_sensor_noise, generate_landscape

IMAGE = generate_landscape(0)
PLUME, OTHER_PLUME = [100, 100, 130, 130], [250, 150, 280, 180]


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Enter a workspace that has one source of other views, and yield its event store."""
    for seed in range(1, 4):
        for index in range(3):
            image = add_sensor_noise(generate_landscape(seed), index)
            write_image(tmp_path / f"calm/{seed}/{START + 600 * index}.jpg", image)
    (tmp_path / "workspace").mkdir()
    monkeypatch.chdir(tmp_path / "workspace")
    with configure_workspace(ConfigChanges([tmp_path / "calm"], {"footage": True, "negatives": True})):
        pass
    with closing(EventStore(layout.EVENT_DATABASE)) as store:
        yield store


def watch_boxes(store, boxes_by_frame, **options):
    """Return the ids of the events."""
    alerts = watch_frames(store, layout.STATE, [(IMAGE, boxes) for boxes in boxes_by_frame], **options)
    return [alert.event_id for alert in alerts]


def build_train_clips(source="verdicts"):
    """Do what a run does up to the split, and return the train clips of `source`."""
    with configure_workspace(ConfigChanges()) as params:
        sources = {name: (layout.SOURCES / name, settings) for name, settings in params.sources.items()}
    merge_sources(sources, layout.MERGED, layout.CACHE)
    split_merged(layout.MERGED, layout.LEDGER, layout.SPLITS, SplitSettings())
    return [clip for clip in read_clips(layout.get_clip_manifest_path("train")) if clip.name.startswith(source)]


def list_boxes(boxes_by_frame):
    return {index: xyxy.tolist() for index, xyxy in boxes_by_frame.items()}


def test_changing_or_undoing_a_verdict_changes_the_data(store):
    [event_id] = watch_boxes(store, [[]] * 3 + [[PLUME]] * 20)
    assert not build_train_clips()
    labels = {index: [PLUME] for index in range(5, 15)}
    for verdict, dismissed, confirmed in (("false", labels, {}), ("expected", {}, labels)):
        store.review_event(event_id, verdict)
        [clip] = build_train_clips()
        assert (list_boxes(clip.dismissed_boxes), list_boxes(clip.boxes)) == (dismissed, confirmed)
        assert (len(clip.times), clip.negative_count) == (15, 0)
    store.undo_review(event_id)
    store.undo_review(event_id)
    assert not build_train_clips() and not list(layout.VERDICTS.rglob("*.jpg"))
    store.review_event(event_id, "false")
    assert not store.apply_retention(0, 0)
    assert build_train_clips() and store.apply_retention(0, 0) and build_train_clips()


def test_simultaneous_events_share_their_frames(store):
    first, second = watch_boxes(store, [[PLUME, OTHER_PLUME]] * 3)
    store.review_event(first, "false")
    store.review_event(second, "fire")
    [clip] = build_train_clips()
    assert (list_boxes(clip.dismissed_boxes), list_boxes(clip.boxes)) == ({2: [PLUME]}, {2: [OTHER_PLUME]})
    store.undo_review(second)
    [clip] = build_train_clips()
    assert (len(clip.times), list_boxes(clip.dismissed_boxes), clip.boxes) == (3, {2: [PLUME]}, {})


def test_doubtful_dismissal_is_no_negative(store):
    boxes = [[PLUME]] * 3 + [[]] * 6 + [[PLUME]] * 3 + [[]] * 24 + [[[0, 0, 320, 120]]] * 3
    for event_id, verdict in zip(watch_boxes(store, boxes, interval=300), ("false", "fire", "false"), strict=True):
        store.review_event(event_id, verdict)
    clips = build_train_clips()
    assert clips and not any(clip.dismissed_boxes for clip in clips)


def test_frames_after_the_verdict_are_not_labelled(store, monkeypatch):
    [event_id] = watch_boxes(store, [[PLUME]] * 8)
    with monkeypatch.context() as patch:
        patch.setattr("fire_core.events.store.time.time", lambda: START + 200)
        store.review_event(event_id, "false")
    assert list(build_train_clips()[0].dismissed_boxes) == [2, 3]


def test_recorded_footage_is_withheld_while_a_verdict_confirms_smoke_near_it(store):
    archive = FootageArchive(layout.RECORDED_FOOTAGE, 10**9)
    [event_id] = watch_boxes(store, [[]] * 12 + [[PLUME]] * 3, interval=300, footage=archive)
    for verdict, is_used in (("false", True), ("fire", False), ("expected", False), ("false", True)):
        store.review_event(event_id, verdict)
        assert bool(build_train_clips("recorded-footage")) == is_used


def test_failing_store_stops_no_run(store, capsys):
    store.review_event(*watch_boxes(store, [[PLUME]] * 3), "false")
    assert build_train_clips()
    Path("cameras.yaml").write_text("events:\n  url: sqlite:///cameras.yaml\n")
    assert build_train_clips() and "Not taking up new verdicts" in capsys.readouterr().err
