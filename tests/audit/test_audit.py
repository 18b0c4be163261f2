import base64
import re
import shlex
from dataclasses import replace
from html import unescape

import cv2
import numpy as np
import pytest
import torch
import typer

from fire_core.audit import features, findings, head, ranker
from fire_core.audit.page import write_audit_page
from fire_core.data.corrections import correct_sample
from fire_core.data.merge import merge_sources, read_merged
from fire_core.data.sample import Sample
from fire_core.data.source import SourceSettings
from fire_core.errors import BackboneUnavailableError, LookoutError
from fire_core.vision.detections import Detections
from fire_core.vision.images import decode_image, write_image
from pipelines.cli import data
from pipelines.config.params import Params, load_params, save_params
from pipelines.workspace import layout
from pipelines.workspace.lifecycle import lock_workspace


def encode_colours(images):
    """Stand in for the pretrained encoders, which need a download: every channel repeats a cell's colour."""
    rows = [
        np.concatenate([
            np.tile(cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA), channels)[..., :channels].ravel()
            for height, width, channels in (features.FINE_SHAPE, features.COARSE_SHAPE)
        ])
        for image in images
    ]  # fmt: skip
    return torch.from_numpy(np.stack(rows)).half()


def write_samples(directory, count):
    """Write images with a green square of smoke on the left and a red square of fire on the right, two per scene."""
    rng, samples = np.random.default_rng(0), []
    for index in range(count):
        corners = rng.integers(0, 16, (2, 2)) + np.array([[0, 0], [40, 0]])
        xyxy, image = np.hstack([corners, corners + 20]), rng.integers(0, 20, (56, 80, 3), np.uint8)
        for channel, (left, top, right, bottom) in enumerate(xyxy, 1):
            image[top:bottom, left:right, channel] = 255
        write_image(path := directory / f"{index}.png", image)
        boxes = Detections.from_arrays(xyxy, [0, 1])
        samples.append(Sample(f"s/{path.name}", path, f"digest{index}", (80, 56), boxes, scene=f"scene{index // 2}"))
    return samples


@pytest.fixture
def fake_encoder(monkeypatch):
    monkeypatch.setattr(features, "FeatureEncoder", type("FeatureEncoder", (), {"__new__": lambda _: encode_colours}))


@pytest.mark.usefixtures("fake_encoder")
def test_each_kind_of_error_is_listed_by_models_that_never_saw_its_scene(tmp_path, monkeypatch):
    samples = write_samples(tmp_path, 70)
    swapped = replace(samples[2].ground_truth, class_ids=np.array([0, 0]))
    extra = Detections.from_arrays([*samples[4].ground_truth.xyxy, [60, 38, 80, 56]], [0, 1, 1])
    errors = {0: samples[0].ground_truth[1:], 2: swapped, 4: extra, 6: Detections.from_arrays()}
    samples = [replace(s, ground_truth=errors.get(index, s.ground_truth)) for index, s in enumerate(samples)]
    samples[8] = replace(samples[8], ground_truth=samples[8].ground_truth[:1], labelled=(0,))  # no error
    head_scenes, ranker_scenes, judged = set(), set(), []

    def train_head(training_samples, cache):
        head_scenes.clear()
        head_scenes.update(sample.scene for sample in training_samples)
        return head.train_head(training_samples, cache)

    def train_ranker(pairs):
        ranker_scenes.clear()
        ranker_scenes.update(scene for scene, _ in pairs)
        return ranker.Ranker([examples for _, examples in pairs])

    def measure_disagreement(sample, prediction):
        judged.append(sample.name)
        assert sample.scene not in head_scenes | ranker_scenes
        return ranker.measure_disagreement(sample, prediction)

    monkeypatch.setattr(findings, "train_head", train_head)
    monkeypatch.setattr(findings, "simulate_errors", lambda s, *rest: (s.scene, ranker.simulate_errors(s, *rest)))
    monkeypatch.setattr(findings, "Ranker", train_ranker)
    monkeypatch.setattr(findings, "measure_disagreement", measure_disagreement)
    monkeypatch.setattr(head, "_MIN_STEPS", 40)
    monkeypatch.setattr(head, "_BATCH_SIZE", 4)
    monkeypatch.setattr(ranker, "_STEP_COUNT", 80)

    result = findings.audit_samples(samples, tmp_path / "cache")

    assert sorted(judged) == sorted(2 * [sample.name for sample in samples])
    assert [finding.score for finding in result] == sorted((finding.score for finding in result), reverse=True)
    reasons = {finding.sample.name: finding.reason for finding in result[:4]}
    assert reasons.pop("s/6.png").startswith("a negative that shows")
    assert reasons.pop("s/2.png") in ("a smoke box on fire", "fire with no box")
    assert reasons == {"s/0.png": "smoke with no box", "s/4.png": "a fire box that is misplaced or on no fire"}
    corrected = {f.sample.name: correct_sample(f.sample, f.correction).ground_truth for f in result}
    assert sorted(corrected["s/0.png"].class_ids) == sorted(corrected["s/4.png"].class_ids) == [0, 1]


@pytest.mark.usefixtures("fake_encoder")
def test_cache_encodes_only_new_images_and_deletes_only_its_stale_files(tmp_path):
    first, second, third = write_samples(tmp_path, 3)
    cache = features.FeatureCache(tmp_path)
    cache.update_features([first, second])
    expected = cache.read_features([second])[0]
    second.image.unlink()
    cache.update_features([second, third])
    assert torch.equal(cache.read_features([second])[0], expected)
    assert len(list(tmp_path.glob("*.f16"))) == len(list(tmp_path.glob("*.png"))) == 2


def test_missing_weights_give_a_one_line_error(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    with pytest.raises(BackboneUnavailableError, match=r"\Athe audit needs the weights[^\n]*\Z"):
        features.FeatureCache(tmp_path).update_features(write_samples(tmp_path, 1))


def test_too_few_scenes_are_refused(tmp_path):
    samples = [replace(sample, scene=f"camera{i % 4}") for i, sample in enumerate(write_samples(tmp_path, 60))]
    with pytest.raises(LookoutError, match="60 images with a box, of 4 scenes"):
        findings.audit_samples(samples, tmp_path / "cache")


@pytest.fixture
def merge_workspace(tmp_path, monkeypatch):
    """Create a workspace with one negative, and return a function that merges it with the saved corrections."""
    monkeypatch.chdir(tmp_path)
    write_image(tmp_path / "source" / "<b>it's $(x).png", np.zeros((56, 80, 3), np.uint8))
    with lock_workspace():
        save_params(Params(sources={"-s": SourceSettings(negatives=True)}))

    def merge_samples():
        merge_sources({"-s": (tmp_path / "source", load_params().sources["-s"])}, layout.MERGED, layout.CACHE)
        return read_merged(layout.MERGED).samples

    return merge_samples


def run_data_command(*arguments):
    typer.main.get_command(data.app).main(list(arguments), standalone_mode=False)


def test_commands_on_the_page_correct_the_next_merge(merge_workspace, tmp_path):
    (sample,) = merge_workspace()
    finding = findings.Finding(sample, "a negative that shows fire", 0.9, np.ones(4), {"fire": ["5,6,40,50"]})
    write_audit_page([finding], tmp_path / "audit.html")
    page = (tmp_path / "audit.html").read_text()
    assert "<b>" not in page
    labelled, suggested = (decode_image(base64.b64decode(text), "") for text in re.findall(r'base64,([^"]+)', page))
    assert suggested.sum() > labelled.sum()
    accept, exclude, keep = (shlex.split(unescape(text))[2:] for text in re.findall("<dd><code>(.*?)</code>", page))

    run_data_command(*accept)
    run_data_command("correct", "--smoke", "unlabelled", "--", sample.name)
    run_data_command(*keep)
    (corrected,) = merge_workspace()
    assert (corrected.ground_truth.xyxy.tolist(), corrected.labelled) == ([[5, 6, 40, 50]], (1,))
    run_data_command(*exclude)
    assert merge_workspace() == []
    run_data_command("correct", "--undo", "--", sample.name)
    assert merge_workspace()[0].is_negative


def test_refused_correction_changes_no_setting(merge_workspace):
    name, content = merge_workspace()[0].name, layout.PARAMS.read_bytes()
    for arguments, message in [
        (["--", name], "exactly one of"),
        (["--exclude", "--fire", "none", "--", name], "exactly one of"),
        (["--fire", "0,0,81,10", "--", name], "outside the image of 80 x 56"),
        (["--fire", "0.1,0.1,0.5,0.5", "--", name], "in pixels"),
        (["--undo", "--", name], "no correction"),
        (["--exclude", "--", name, "-s/other.png"], "not a still image"),
        (["--exclude", "other/a.png"], "SOURCE is one of -s"),
    ]:
        with pytest.raises(LookoutError, match=message):
            run_data_command("correct", *arguments)
    assert layout.PARAMS.read_bytes() == content
