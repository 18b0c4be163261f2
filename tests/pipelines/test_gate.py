"""The gate, on real bundles with scripted predictions."""

import json
from dataclasses import asdict, replace

import pytest

from fire_core.evaluation.comparison import GateSettings
from pipelines.promotion.gate import Decision, compute_common_map50, evaluate_candidate
from tests.evaluation.fake_model import BOX, OTHER_BOX, create_fake_bundle, create_fake_sample

MODELS = ("good", "fair", "marginal", "empty", "noisy", "swapped", "no_fire")
DEFAULTS = GateSettings()


def build_predictions(index, class_id):
    correct = [(BOX, class_id, 0.9)]
    return [
        correct,
        correct if index % 4 < 2 else [],
        correct if index % 4 < 2 or index in (2, 3) else [],
        [],
        correct,
        [(BOX, 1 - class_id, 0.9)],
        correct if class_id == 0 else [(BOX, class_id, 0.2)],
    ]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bundles")
    return {name: create_fake_bundle(directory / name, row) for row, name in enumerate(MODELS)}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    alarms = [[(OTHER_BOX, 0, 0.6)] if name == "noisy" else [] for name in MODELS]
    return [
        *(create_fake_sample(directory, f"old/{i}", [(BOX, i % 2)], *build_predictions(i, i % 2)) for i in range(32)),
        *(create_fake_sample(directory, f"negative/{i}", [], *alarms) for i in range(8)),
    ]


@pytest.fixture(scope="module")
def mislabelled(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mislabelled")
    return [
        create_fake_sample(directory, f"new/{i}", [(BOX, 1 - i % 2)], *build_predictions(i, i % 2)) for i in range(120)
    ]


def list_failed_checks(decision):
    return [row[0] for row in decision.format_table()[1] if row[-1] == "FAILS"]


def replace_info(bundle, **fields):
    """Return `bundle` with `fields` changed, also in the components that have them."""
    components = {
        name: component.model_copy(update={key: value for key, value in fields.items() if hasattr(component, key)})
        for name, component in bundle.info.components.items()
    }
    return replace(bundle, info=bundle.info.model_copy(update=fields | {"components": components}))


def test_better_model_is_promoted(models, samples):
    decision = evaluate_candidate(models["good"], models["fair"], samples, DEFAULTS)
    assert decision.promote and not list_failed_checks(decision)
    assert decision.reason == "its mAP50 on 40 test images is 1.000, against 0.505 for fair, a gain at 95% confidence"


@pytest.mark.parametrize(
    ("candidate", "champion", "failed", "expected_text"),
    [
        ("fair", "good", ["mAP50", "smoke recall", "fire recall", "false alarms at 90% recall"], "which is no gain"),
        ("fair", "fair", ["mAP50"], "which is no gain"),
        ("marginal", "fair", ["mAP50"], "a gain that could be chance"),
        ("noisy", "fair", ["false alarms"], "false alarms rise from 0.0% to 100.0%"),
        ("no_fire", "fair", ["fire recall"], "fire recall falls from 50.0% to 0.0%"),
    ],
)
def test_refusal_gives_its_reason(models, samples, candidate, champion, failed, expected_text):
    decision = evaluate_candidate(
        models[candidate], models[champion], samples, DEFAULTS, [sample.digest for sample in samples]
    )
    failed_on_all_images = [name for name in list_failed_checks(decision) if " on source " not in name]
    assert not decision.promote and failed_on_all_images == failed and expected_text in decision.reason


def test_guards_are_settings(models, samples):
    assert evaluate_candidate(models["noisy"], models["fair"], samples, GateSettings(max_false_alarm_rise=1)).promote
    assert evaluate_candidate(models["no_fire"], models["fair"], samples, GateSettings(max_recall_drop=0.6)).promote


@pytest.mark.parametrize("is_test_set_known", [True, False])
def test_large_mislabelled_source_does_not_hide_a_regression(models, samples, mislabelled, is_test_set_known):
    tested_on = [sample.digest for sample in samples] if is_test_set_known else None
    decision = evaluate_candidate(models["swapped"], models["good"], samples + mislabelled, DEFAULTS, tested_on)
    subset = "the champion's own test images" if is_test_set_known else "source old"
    assert not decision.promote and list_failed_checks(decision) == [
        f"smoke recall on {subset}",
        f"fire recall on {subset}",
    ]
    assert f"smoke recall on {subset} falls from 100.0% to 0.0%" in decision.reason


def build_tower_samples(directory, scene_sizes, candidate_hit_count, alarm_count=None):
    """Return a source where `good` detects its first `candidate_hit_count` boxes, and `fair` detects every box.

    With `alarm_count`, the images are negative, and `good` raises a false alarm on that many.
    """
    scenes = [f"tower {index}" for index, size in enumerate(scene_sizes) for _ in range(size)]
    hit, samples = [(BOX, 0, 0.9)], []
    for index, scene in enumerate(reversed(scenes)):
        if alarm_count is None:
            script = [(BOX, 0)], hit if index < candidate_hit_count else [], hit
        else:
            script = [], [(OTHER_BOX, 0, 0.6)] if index < alarm_count else [], []
        samples.append(replace(create_fake_sample(directory, f"towers/{index}", *script), scene=scene))
    return samples


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Return a large source where `good` beats `fair`."""
    directory = tmp_path_factory.mktemp("photos")
    return [
        *(
            create_fake_sample(directory, f"photos/{i}", [(BOX, i % 2)], *build_predictions(i, i % 2))
            for i in range(240)
        ),
        *(create_fake_sample(directory, f"photos/negative{i}", []) for i in range(20)),
    ]


@pytest.mark.parametrize("is_test_set_known", [True, False])
@pytest.mark.parametrize("scene_sizes", [[22], [11, 11], [20, 2], [18, 1, 1, 1, 1]])
def test_recall_collapse_in_small_source_is_refused(models, photos, tmp_path, scene_sizes, is_test_set_known):
    test_samples = photos + build_tower_samples(tmp_path, scene_sizes, candidate_hit_count=2)
    tested_on = [sample.digest for sample in test_samples] if is_test_set_known else None
    decision = evaluate_candidate(models["good"], models["fair"], test_samples, DEFAULTS, tested_on)
    assert not decision.promote and list_failed_checks(decision) == ["smoke recall on source towers"]
    assert "smoke recall on source towers falls from 100.0% to 9.1%" in decision.reason


def test_false_alarm_collapse_in_small_source_is_refused(models, photos, tmp_path):
    towers = build_tower_samples(tmp_path, [20, 2], 0, alarm_count=18)
    decision = evaluate_candidate(models["good"], models["fair"], photos + towers, DEFAULTS)
    assert not decision.promote and "false alarms on source towers" in list_failed_checks(decision)


@pytest.mark.parametrize(
    ("scene_sizes", "candidate_hit_count", "expected"),
    [([22], 17, True), ([3], 0, True), ([4], 0, False), ([22], 11, False), ([1] * 22, 17, False)],
)
def test_source_guard_tolerance_depends_on_counts(models, photos, tmp_path, scene_sizes, candidate_hit_count, expected):
    towers = build_tower_samples(tmp_path, scene_sizes, candidate_hit_count)
    assert evaluate_candidate(models["good"], models["fair"], photos + towers, DEFAULTS).promote == expected


def test_first_champion_must_clear_the_floor(models, samples):
    assert evaluate_candidate(models["fair"], None, samples, DEFAULTS).promote
    assert "under the floor" in evaluate_candidate(models["empty"], None, samples, DEFAULTS).reason


@pytest.mark.parametrize("champion", [None, "fair"])
def test_too_few_labelled_images_is_a_stated_reason(models, samples, champion):
    refusal = evaluate_candidate(models["good"], models.get(champion), samples[3:], DEFAULTS)
    assert not refusal.promote and "too little test data" in refusal.reason and "there are 29" in refusal.reason
    assert evaluate_candidate(models["good"], models.get(champion), samples[3:], GateSettings(min_images=29)).promote


def test_two_cameras_suffice_for_a_first_champion_but_not_for_a_gain(models, samples):
    frames = [replace(sample, scene=f"camera {index // 20}") for index, sample in enumerate(samples)]
    assert evaluate_candidate(models["good"], None, frames, DEFAULTS).promote
    refusal = evaluate_candidate(models["good"], models["fair"], frames, DEFAULTS)
    assert not refusal.promote and list_failed_checks(refusal) == ["labelled scenes"]


@pytest.mark.parametrize(
    ("readings_ms", "expected_ms", "is_too_slow"), [([8], 8, False), ([90, 40, 9], 9, False), ([90, 11, 40], 11, True)]
)
def test_latency_is_the_lowest_of_three_readings(models, samples, monkeypatch, readings_ms, expected_ms, is_too_slow):
    readings = iter(readings_ms)
    monkeypatch.setattr("pipelines.promotion.gate.measure_latency_ms", lambda *_: next(readings))
    monkeypatch.setattr("pipelines.promotion.gate._LATENCY_RETRY_SECONDS", 0)
    decision = evaluate_candidate(models["good"], models["fair"], samples, GateSettings(max_latency_ms=10))
    assert (decision.is_too_slow, decision.promote, decision.was_scored) == (
        is_too_slow,
        not is_too_slow,
        not is_too_slow,
    )
    assert decision.figures[-1]["candidate"] == expected_ms and ("over the budget" in decision.reason) == is_too_slow


def test_scenes_that_either_model_trained_on_are_excluded(models, samples):
    champion = replace_info(models["fair"], trained_on=[sample.digest for sample in samples])
    refusal = evaluate_candidate(models["good"], champion, samples, DEFAULTS)
    assert not refusal.promote and "no labelled scene" in refusal.reason
    partly_trained = replace_info(models["good"], trained_on=[f"old/{i}" for i in range(32) if i % 4 >= 2])
    assert compute_common_map50([partly_trained, models["fair"]], samples) == ([1, 1], 24)


def test_decision_round_trips_through_a_tag(models, samples):
    many_sources = [replace(sample, name=f"{'🔥' * 60}{index // 2}/a.png") for index, sample in enumerate(samples)]
    decision = evaluate_candidate(models["swapped"], models["good"], many_sources, GateSettings(max_latency_ms=1e6))
    stored = json.dumps(asdict(decision), allow_nan=False)
    assert len(stored) < 5000 and Decision(**json.loads(stored)) == decision
    assert Decision(**json.loads('{"promote": true, "reason": "it is better"}')).format_table()[1] == []
