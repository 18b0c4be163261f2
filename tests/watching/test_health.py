import io
import threading
import time
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest

from fire_core.watching import health as health_module
from fire_core.watching.health import Health, StateStore
from fire_core.watching.model import ModelReloader
from fire_core.watching.settings import AlertSettings, Camera
from tests.watching.fake_camera import (
    MjpegCamera,
    encode_h264,
    encode_jpeg,
    generate_frame,
    run_watcher,
    serve_http,
    wait_until,
    write_fake_bundle,
)

BACKGROUND = cv2.resize(np.random.default_rng(0).integers(60, 200, (24, 40, 3), np.uint8), (320, 192))


@pytest.fixture
def model(tmp_path):
    return ModelReloader(str(write_fake_bundle(tmp_path / "model")))


def draw_clock(image, seconds, baseline=18):
    return cv2.putText(image.copy(), f"12:{seconds // 60:02}:{seconds % 60:02}", (5, baseline), 0, 0.5, (255,) * 3)


def add_noise(image, seed):
    return np.clip(image + np.random.default_rng(seed).normal(0, 2, image.shape), 0, 255).astype(np.uint8)


def decode_jpeg(content):
    return cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)


def get_states(images, previous_state="ok"):
    """Return the state after each of `images`, which are a minute apart."""
    health, states = Health(AlertSettings(), 0, previous_state), []
    for minute, image in enumerate(images):
        health.record_frame(image, 60 * minute)
        states.append(health.get_state(60 * minute))
    return states


@pytest.mark.parametrize(("frame_interval", "ok_after", "dead_after"), [(1, 29, 31), (60, 140, 160), (300, 700, 800)])
def test_stall_timeout_follows_the_frame_interval(frame_interval, ok_after, dead_after):
    health = Health(AlertSettings(), 0)
    for tick in range(5):
        health.record_frame(generate_frame(tick), tick * frame_interval)
    assert [health.get_state(4 * frame_interval + delay) for delay in (ok_after, dead_after)] == ["ok", "dead"]


def test_loop_of_old_images_is_frozen():
    assert get_states(map(generate_frame, [0, 1, 0, 1, 0, 1, 0, 1, 2])) == ["ok"] * 7 + ["frozen", "ok"]


@pytest.mark.parametrize("baseline", [18, 186])
@pytest.mark.parametrize("codec", ["jpeg", "h264"])
def test_frozen_image_under_a_running_clock_is_frozen(codec, baseline):
    if codec == "jpeg":
        images = [decode_jpeg(encode_jpeg(draw_clock(BACKGROUND, 60 * minute, baseline))) for minute in range(12)]
    else:
        with av.open(io.BytesIO(encode_h264(draw_clock(BACKGROUND, index, baseline) for index in range(120)))) as video:
            images = [frame.to_ndarray(format="bgr24") for frame in video.decode(video=0)][::10]
    states = get_states(images)
    assert set(states[:6]) == {"ok"} and set(states[-3:]) == {"frozen"}


def test_static_scene_with_sensor_noise_is_not_frozen():
    assert set(get_states(decode_jpeg(encode_jpeg(add_noise(BACKGROUND, seed))) for seed in range(12))) == {"ok"}


@pytest.mark.parametrize("variant", ["identical", "noise", "clock"])
def test_black_images_are_dark_and_never_frozen(variant):
    black = np.zeros_like(BACKGROUND)
    images = [
        {"identical": black, "noise": add_noise(black + 8, minute), "clock": draw_clock(black, minute)}[variant]
        for minute in range(8)
    ]
    assert get_states([*images, generate_frame(1), generate_frame(2)]) == ["ok"] * 6 + ["dark"] * 2 + ["ok"] * 2


def test_previous_state_is_cleared_only_by_evidence():
    assert Health(AlertSettings(), 0, "dead").get_state(10) is None
    assert get_states([generate_frame(0)], "dead") == ["ok"]
    assert get_states(map(generate_frame, [0, 0, 1]), "frozen") == [None, None, "ok"]
    assert get_states([0 * BACKGROUND, generate_frame(0)], "dark") == [None, "ok"]


@pytest.mark.parametrize(
    ("idle_seconds", "durations", "expected"),
    [
        (0, [5, 0.5, 0.5, 0.5], ["ok"] * 4),
        (0, [40, 40, 0.5, 0.5, 0.5], ["ok", "behind", "behind", "behind", "ok"]),
        (55, [5, 5, 5], ["ok"] * 3),  # a frame a minute: none is skipped
    ],
)
def test_slow_processing_is_behind_and_not_dead(idle_seconds, durations, expected):
    health, now, states = Health(AlertSettings(), 0), 0, []
    for tick, duration in enumerate(durations):
        now += idle_seconds
        health.start_processing(now)
        health.record_frame(generate_frame(tick), now)
        now += duration
        health.finish_processing(now)
        states.append(health.get_state(now))
    assert states == expected


def test_behind_is_reported_while_inference_is_still_running(model, monkeypatch):
    monkeypatch.setattr(health_module, "_MIN_OVERRUN_SECONDS", 0.5)
    released = threading.Event()
    slow_model = SimpleNamespace(get_model=lambda: released.wait(90) and model.get_model())
    with (
        serve_http(MjpegCamera()) as host,
        run_watcher([Camera(name="tower", source=f"http://{host}/", interval=0.05)], slow_model) as listener,
    ):
        wait_until(lambda: listener.states)
        released.set()
        wait_until(lambda: len(listener.states) > 1)
    assert listener.states[:2] == [("tower", "behind"), ("tower", "ok")]


def test_dead_camera_that_recovers_across_a_restart_is_reported_ok_once(model, tmp_path):
    fake_camera, store = MjpegCamera(), StateStore(tmp_path / "states")
    with serve_http(fake_camera) as host:
        for mode, dead_after, expected in (("cut", 0.5, ["dead"]), ("live", 30, ["ok"]), ("live", 30, [])):
            fake_camera.mode, last_tick = mode, fake_camera.tick + 10 * (mode == "live")
            camera = Camera(name="tower", source=f"http://{host}/", dead_after=dead_after)
            with run_watcher([camera], model, store) as listener:
                wait_until(lambda expected=expected: len(listener.states) >= len(expected))
                wait_until(lambda tick=last_tick: fake_camera.tick >= tick)
            assert [state for _, state in listener.states] == expected


@pytest.mark.parametrize("scheme", ["Basic", "Digest"])
def test_wrong_http_password_is_tried_once_for_all_channels_of_a_host(scheme, model):
    attempts = []

    def handle_request(request):
        attempts.extend(filter(None, [request.headers["Authorization"]]))
        request.send_reply(401, b"", WWW_Authenticate=f'{scheme} realm="camera", nonce="1", qop="auth"')

    with serve_http(handle_request) as host:
        cameras = [Camera(name=name, source=f"http://admin:wrong@{host}/{name}") for name in "abc"]
        with run_watcher(cameras, model) as listener:
            wait_until(lambda: len(listener.states) == 3)
            time.sleep(2)
    assert (sorted(listener.states), len(attempts)) == ([(name, "dead") for name in "abc"], 1)
