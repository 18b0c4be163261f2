"""From negative footage alone to a change model that finds a plume in another view."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logit

from fire_core.data.clip import Clip, pack_clips
from fire_core.data.disturbances import DISTURBANCES
from fire_core.data.plumes import Plume, blend_smoke, find_skyline
from fire_core.errors import LookoutError
from fire_core.export.change_export import export_change_model
from fire_core.inference.change import ChangeDetector, ChangeHistory, ChangeInfo
from fire_core.training.change_examples import BACKGROUND, CANDIDATE, IGNORED, SMOKE, ExampleSampler
from fire_core.training.change_recipe import ChangeRecipe
from fire_core.training.change_task import train_change_model
from fire_core.vision.images import write_image
from tests.change.test_history import generate_terrain

SKYLINE, SOURCE_XY = 64, (150, 120)


def generate_frames(seed, count, ignition_minute=np.inf):
    """Yield a 256x192 view once a minute, with sensor noise."""
    rng, view = np.random.default_rng(seed), generate_terrain(seed, (192, 256)).astype(np.float32) * 0.5 + 30
    view[:SKYLINE] = 220, 190, 160
    plume = Plume.sample(np.random.default_rng(1), SOURCE_XY, 10, scale=2)
    for minute in range(count):
        density = plume.render_density(rng, minute - ignition_minute, view.shape[:2])
        smoke = blend_smoke(view, density / max(density.max(), 1e-3), np.float32([200, 200, 200]))
        yield (view + smoke + rng.normal(0, 1.5, view.shape)).clip(0, 255).astype(np.uint8)


def write_clip(directory, seed, **labels):
    files = [directory / f"{seed}-{minute}.png" for minute in range(12)]
    for file, frame in zip(files, generate_frames(seed, len(files)), strict=True):
        write_image(file, frame)
    times = tuple(60.0 * minute for minute in range(len(files)))
    return Clip(str(seed), tuple(files), tuple(file.name for file in files), times, (256, 192), **labels)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    directory = tmp_path_factory.mktemp("change")
    recipe = ChangeRecipe(width=16, epochs=2, steps=80, batch=8, disturbances=0.2, device="cpu")
    clips = [write_clip(directory, seed) for seed in range(2)]
    train_change_model(recipe, clips, directory / "packs", directory, directory / "checkpoints")
    export_change_model(directory / "change.safetensors", directory / "exported")
    return ChangeDetector(directory / "exported")


@pytest.mark.parametrize("scale", [1, 3])
def test_model_trained_without_labels_finds_a_plume_in_an_unseen_view(detector, scale):
    history = ChangeHistory()
    frames = (frame.repeat(scale, 0).repeat(scale, 1) for frame in generate_frames(7, 16, ignition_minute=10))
    results = [detector.detect(history, 60 * minute, frame) for minute, frame in enumerate(frames)]
    assert results[0] is None
    negative_score = max(result.scores.max(initial=0) for result in results[2:11])
    assert results[-1].scores[0] > max(0.5, negative_score)
    left, top, right, bottom = results[-1].xyxy[0] / scale
    assert left - 16 < SOURCE_XY[0] < right + 16 and top < SOURCE_XY[1] < bottom + 16


@pytest.mark.parametrize("shape_hw", [(1, 1), (37, 51), (5, 3000)])
def test_any_frame_size_is_accepted_and_fast_cameras_are_sampled(detector, shape_hw):
    history, frame = ChangeHistory(), np.full((*shape_hw, 3), 90, np.uint8)
    compared = [second for second in range(200) if detector.detect(history, second, frame) is not None]
    assert compared and set(np.diff(compared)) == {28}


@pytest.mark.parametrize("ignition_time", [300, -np.inf])
def test_unlabelled_smoke_is_never_a_negative(tmp_path, ignition_time):
    fire = write_clip(tmp_path, 1, ignition_time=ignition_time, boxes={8: np.float32([[140, 100, 160, 120]])})
    for file in fire.images[fire.negative_count :]:
        write_image(file, np.full((192, 256, 3), (0, 0, 255), np.uint8))  # marks the frames after ignition
    clips = pack_clips([write_clip(tmp_path, 0), fire], 2048, tmp_path)
    frames, _, targets = ExampleSampler(clips, ChangeRecipe(disturbances=0)).sample_batch(np.random.default_rng(0), 64)
    is_marked = (frames[..., 2].astype(int) - frames[..., 0]).min((1, 2)) > 60
    assert is_marked.any() and (targets == BACKGROUND).all((1, 2)).any()
    assert (targets[is_marked] >= CANDIDATE).any((1, 2)).all()


def test_dismissed_box_is_the_only_negative_of_its_frame_and_one_verdict_is_a_small_part_of_a_batch(tmp_path):
    event = write_clip(tmp_path, 1, ignition_time=-np.inf, dismissed_boxes={8: np.float32([[140, 100, 156, 116]])})
    for file in event.images:
        write_image(file, np.full((192, 256, 3), (0, 0, 255), np.uint8))  # marks its frames
    sampler = ExampleSampler(pack_clips([write_clip(tmp_path, 0), event], 2048, tmp_path), ChangeRecipe(disturbances=0))
    frames, _, targets = sampler.sample_batch(np.random.default_rng(0), 512)
    is_marked = np.median(frames[..., 2].astype(int) - frames[..., 0], (1, 2)) > 60
    background_counts = (targets[is_marked] == BACKGROUND).sum((1, 2))
    assert 0 < is_marked.mean() < 0.03 and 4 <= background_counts.max() <= 16


def test_real_plume_is_located_inside_its_box_and_transplanted_to_other_views(tmp_path):
    fire = write_clip(tmp_path, 1, ignition_time=300, boxes={8: np.float32([[100, 60, 200, 130]])})
    for file, frame in zip(fire.images, generate_frames(1, 12, ignition_minute=4.5), strict=True):
        write_image(file, frame)
    recipe = ChangeRecipe(real=0.45, simulated=0.45, transplanted=1, disturbances=0)
    sampler = ExampleSampler(pack_clips([write_clip(tmp_path, 0), fire], 2048, tmp_path), recipe)
    real, transplanted, _ = np.split(sampler.sample_batch(np.random.default_rng(0), 40)[2], [18, 36])
    assert 0 < (real == SMOKE).sum() < (real == CANDIDATE).sum() / 3
    assert (transplanted == SMOKE).any((1, 2)).mean() > 0.6 and (transplanted == IGNORED).any()


class ScriptedDetector(ChangeDetector):
    """Runs the confirmation and the noise floor on given logits."""

    def __init__(self, logits, format_version):
        self.info = ChangeInfo(format_version=format_version, width=16, size=256, trained_on=[])
        self._graph = lambda *_: [next(logits)]


@pytest.mark.parametrize(("format_version", "expected_logits"), [(1, [4, 4]), (2, [4.4, 2])])
def test_noise_floor_lowers_a_recurring_response_by_a_bounded_amount(format_version, expected_logits):
    logits, history = np.full((30, 24, 32), -5, np.float32), ChangeHistory()
    logits[:, 5, 5] = logits[-3:, 15, 25] = 4
    detector, frame = ScriptedDetector(iter(logits), format_version), next(generate_frames(0, 1))
    *_, result = (detector.detect(history, 60 * minute, frame) for minute in range(31))
    assert logit(result.scores).tolist() == pytest.approx(expected_logits, abs=0.01)
    assert result.xyxy[-1 if format_version == 2 else 0].tolist() == [40, 40, 48, 48]


def test_footage_without_negatives_is_refused(tmp_path):
    with pytest.raises(LookoutError, match="needs training footage without fire"):
        ExampleSampler(pack_clips([write_clip(tmp_path, 0, ignition_time=0)], 2048, tmp_path), ChangeRecipe())


def test_skyline_ignores_moving_clouds():
    frames = np.stack(list(generate_frames(0, 12)))
    for seed, frame in enumerate(frames):
        frame[20:44] = frame[20:44] + (generate_terrain(100 + seed, (24, 256)) - 110.0) / 4
    assert np.abs(find_skyline(frames) - SKYLINE).max() <= 6


@settings(derandomize=True, deadline=None, max_examples=10)
@given(st.integers(0, 2**32 - 1))
def test_disturbances_are_finite_and_keep_frames_of_equal_age_equal(seed):
    for add_disturbance, _ in DISTURBANCES:
        frames = np.stack([generate_terrain()] * 4).astype(np.float32)
        add_disturbance(np.random.default_rng(seed), frames, np.float32([0, 10, 10, 20]))
        assert np.isfinite(frames).all() and np.array_equal(frames[1], frames[2]), add_disturbance.__name__
