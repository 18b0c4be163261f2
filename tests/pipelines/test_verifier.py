"""The verifier, from its training to the gate, with a scripted detector and a small real vision transformer.

Images with smoke are bright and the others dark, and the detector gives both the same score.
"""

import shutil
import subprocess
import sys
from contextlib import chdir
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from fire_core.data.clip import Clip
from fire_core.data.sample import write_samples
from fire_core.errors import LookoutError
from fire_core.evaluation.comparison import GateSettings
from fire_core.inference.bundle import DETECTOR, VERIFIER, Bundle, assemble_bundle
from fire_core.inference.crop_encoder import CropEncoder
from fire_core.inference.detector import Detector
from fire_core.inference.verifier import VerifierCache
from fire_core.training.verifier_examples import collect_examples
from fire_core.training.verifier_recipe import VerifierRecipe
from fire_core.vision.detections import Detections
from fire_core.vision.images import read_image
from pipelines.config.params import Params
from pipelines.config.verifier_retry import list_retry_stages
from pipelines.promotion.gate import evaluate_candidate
from pipelines.stages.export import calibrate_bundle
from pipelines.workspace import layout
from tests.evaluation.fake_model import BOX, OTHER_BOX, SIDE, create_fake_bundle, create_fake_sample

ENCODER = "test_vit.r160_in1k"


def create_split(directory, split, negative_count=12, negative_brightness=40):
    boxes = [(BOX, 0, 0.6)]
    return [
        *(create_fake_sample(directory, f"a/{split}{i}", [(BOX, 0)], boxes, brightness=220 + i) for i in range(30)),
        *(
            create_fake_sample(directory, f"b/{split}{i}", [], boxes, brightness=negative_brightness + i)
            for i in range(negative_count)
        ),
    ]


def export_with_verifier(directory, recipe, **val_options):
    with chdir(directory):
        write_samples(layout.get_manifest_path("train"), create_split(directory, "train"))
        write_samples(layout.get_manifest_path("val"), create_split(directory, "val", **val_options))
        bundle = create_fake_bundle(layout.ModelFiles.from_name("fake").bundle, 0)
        calibrate_bundle({"verifier": recipe.model_dump(), "false_alarm_rate": 0.1}, "fake")
        return Bundle.open(bundle.directory)


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("encoder")
    save_file(timm.create_model(ENCODER).state_dict(), directory / "model.safetensors")
    return VerifierRecipe(encoder=ENCODER, encoder_weights=str(directory), crop_size=32, depth=1)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, recipe):
    directory = tmp_path_factory.mktemp("workspace")
    bundle, samples = export_with_verifier(directory, recipe), create_split(directory, "test")
    return SimpleNamespace(bundle=bundle, samples=samples, positive=samples[15].image, negative=samples[-1].image)


@pytest.fixture
def crop_counts(monkeypatch):
    counts, encode = [], CropEncoder.__call__
    monkeypatch.setattr(CropEncoder, "__call__", lambda self, crops: counts.append(len(crops)) or encode(self, crops))
    return counts


def test_verifier_removes_false_alarms_and_keeps_hits(trained):
    detector, unverified = Detector(trained.bundle), Detector(trained.bundle.exclude_verifier())
    assert list(trained.bundle.info.components) == [DETECTOR, VERIFIER]
    assert (len(detector(trained.positive)), len(detector(trained.negative))) == (1, 0)
    assert len(unverified(trained.negative)) == 1
    assert detector(trained.positive).to_json() == detector(read_image(trained.positive), 0.001).to_json()


def test_only_distinct_candidates_are_encoded(trained, tmp_path, crop_counts):
    detector = Detector(trained.bundle)
    detector(create_fake_sample(tmp_path, "weak", [], [(BOX, 0, 0.2)]).image, threshold=0.3)
    assert sum(crop_counts) == 0
    boxes = [(BOX, 0, 0.9), (BOX, 1, 0.8), (OTHER_BOX, 0, 0.7)]
    assert len(detector(create_fake_sample(tmp_path, "three", [], boxes, brightness=230).image, threshold=0.3)) == 3
    assert sum(crop_counts) == 2


def test_cache_verifies_a_box_again_only_after_a_change(trained, crop_counts):
    detector, cache, image = Detector(trained.bundle), VerifierCache(), read_image(trained.positive)
    noisy, changed = image.copy(), image.copy()
    noisy[2:] += np.random.default_rng(0).integers(0, 4, noisy[2:].shape, np.uint8)
    changed[20:24, 20:24] -= 20
    for frame in (image, noisy, changed, changed):
        detector(frame, cache=cache)
    Detector(trained.bundle)(changed, cache=cache)  # as after a promotion
    assert crop_counts == [1, 0, 1, 0, 1]


def test_assembled_bundle_keeps_the_verifier_and_runs_without_torch(trained, tmp_path):
    assemble_bundle({DETECTOR: trained.bundle}, tmp_path)
    script = (
        "import sys, pathlib; from fire_core import Detector; "
        "print(len(Detector.load(pathlib.Path(sys.argv[1]))(sys.argv[2])), {'torch', 'scipy'} & sys.modules.keys())"
    )
    result = subprocess.run([sys.executable, "-c", script, tmp_path, trained.negative], capture_output=True, text=True)
    assert result.stdout.strip() == "0 set()", result.stderr


@pytest.mark.parametrize("name", ["head.npy", "encoder.xml"])
def test_damaged_verifier_is_an_error(trained, tmp_path, name):
    directory = shutil.copytree(trained.bundle.directory, tmp_path / "bundle")
    (directory / VERIFIER / name).write_text("damaged")
    with pytest.raises(LookoutError, match=name):
        Detector.load(directory)
    (directory / VERIFIER / name).unlink()
    with pytest.raises(LookoutError, match=f"has no verifier/{name}"):
        Bundle.open(directory)


def test_gate_promotes_a_verifier_and_refuses_its_loss(trained):
    verified, unverified = trained.bundle, trained.bundle.exclude_verifier()
    decision = evaluate_candidate(verified, unverified, trained.samples, GateSettings(max_recall_drop=0.1))
    assert decision.promote, decision.reason
    refusal = evaluate_candidate(unverified, verified, trained.samples, GateSettings())
    assert not refusal.promote and "false alarms at 90% recall rise from 0.0% to 100.0%" in refusal.reason
    assert not evaluate_candidate(verified, verified, trained.samples, GateSettings()).promote


def test_gate_compares_at_the_candidates_false_alarm_rate(tmp_path):
    scores = [0.9] * 24 + [0.55] * 16
    samples = [create_fake_sample(tmp_path, f"p{i}", [(BOX, 0)], [(BOX, 0, score)]) for i, score in enumerate(scores)]
    samples += [create_fake_sample(tmp_path, f"n{i}", [], [(BOX, 0, 0.6)]) for i in range(3)]
    champion = create_fake_bundle(tmp_path / "old", 0, false_alarm_rate=1)
    strict = create_fake_bundle(tmp_path / "new", 0, false_alarm_rate=0, thresholds={"smoke": 0.601, "fire": 0.601})
    assert "smoke recall falls" in evaluate_candidate(strict, champion, samples, GateSettings()).reason
    decision = evaluate_candidate(strict, champion, samples, GateSettings(), val_samples=samples)
    assert decision.promote and "false_alarm_rate changed from 1 to 0" in decision.reason


def test_too_few_negatives_skip_the_verifier_before_any_download(tmp_path, capsys):
    bundle = export_with_verifier(tmp_path, VerifierRecipe(encoder="unknown"), negative_count=9)
    assert VERIFIER not in bundle.info.components and "has 9 of those" in capsys.readouterr().err


def test_verifier_that_harms_val_is_left_out(tmp_path, recipe, monkeypatch, capsys):
    from pipelines.stages import train_verifier

    fit_head = train_verifier.fit_head
    monkeypatch.setattr(train_verifier, "fit_head", lambda *arguments: -fit_head(*arguments))
    bundle = export_with_verifier(tmp_path, recipe)
    assert VERIFIER not in bundle.info.components and not (bundle.directory / VERIFIER).exists()
    assert "is not used" in capsys.readouterr().err


def test_offline_export_goes_on_and_is_retried_once_weights_exist(tmp_path, recipe, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.chdir(tmp_path)
    offline, models = VerifierRecipe(encoder=ENCODER), {"fake": {"architecture": "scout"}}
    assert VERIFIER not in export_with_verifier(tmp_path, offline).info.components
    assert "could not be downloaded" in capsys.readouterr().err
    assert list_retry_stages(Params(models=models, verifier=offline)) == []
    assert list_retry_stages(Params(models=models, verifier=recipe)) == ["export@fake"]


def test_only_labelled_regions_become_negatives(tmp_path):
    flames = create_fake_sample(tmp_path, "a/flames", [([0, 0, 6, 6], 1)])  # its smoke may be unlabelled
    unboxed = replace(create_fake_sample(tmp_path, "a/unboxed", []), unboxed=(0,), labelled=())
    no_fire = replace(create_fake_sample(tmp_path, "a/no_fire", []), labelled=(1,))  # it may show smoke
    dismissed = {0: np.float32([OTHER_BOX])}
    clip = Clip("events/view", (flames.image,), ("frame",), (0,), (SIDE, SIDE), -np.inf, dismissed_boxes=dismissed)
    prediction = Detections.from_arrays([OTHER_BOX], [0], [0.9])
    samples = [flames, unboxed, no_fire]
    examples = collect_examples(samples, [clip], lambda selected: [prediction] * len(selected), SIDE, 10)
    labels = {entry.sample.digest: entry.labels.tolist() for entry in examples}
    assert labels == {"frame": [False], "a/flames": [True], "a/unboxed": [True]}
