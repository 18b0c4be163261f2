"""The console's command, guards and routes."""

import re
import subprocess

import httpx
import pytest

from fire_core.vision.images import decode_image
from pipelines.console.api import PAGE_SIZE, router
from pipelines.console.images import crop_close_up
from tests.console.conftest import TOKEN, encode_frame, run_console
from tests.pipelines.cli_runner import CHECKOUT, Workspace

API_REQUESTS = [(*route.methods, "/api" + re.sub(r"{\w+}", "1", route.path)) for route in router.routes]


def test_command_serves_with_a_token_and_without_the_training_packages(tmp_path):
    stub_directory = tmp_path / "stubs"
    stub_directory.mkdir()
    for package in ("torch", "mlflow", "dvc", "prefect", "bentoml", "scipy", "matplotlib"):
        (stub_directory / f"{package}.py").write_text("raise SystemExit(f'imported {__name__}')")
    (tmp_path / "token").write_text(TOKEN)
    workspace = Workspace(tmp_path, CHECKOUT)
    result = workspace.run_command(workspace.build_command("console", "--host", "0.0.0.0"), status=1)
    assert "needs a token" in result.stderr

    command = workspace.build_command("console", "--port", 0, "--token-file", "token")
    environment = workspace.build_environment(PYTHONPATH=f"{stub_directory}:{CHECKOUT}")
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0]
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                assert client.get("/api/status").status_code == 401
                assert client.get("/api/status", headers={"Authorization": f"Bearer {TOKEN}"}).json()["open"] == []
        finally:
            process.terminate()
    assert process.returncode == 0


def test_token_guards_every_route_but_the_pages_files(token_console):
    assert {token_console.client.request(method, path).status_code for method, path in API_REQUESTS} == {401}
    assert {token_console.client.get(path).status_code for path in ("/", "/console.js", "/livez")} == {200}


def test_without_token_other_sites_and_hosts_are_refused(console):
    for headers in ({"Origin": "https://other.example"}, {"Origin": "null"}, {"Host": "rebound.example"}):
        responses = [console.client.request(method, path, headers=headers) for method, path in API_REQUESTS]
        assert {response.status_code for response in responses} == {403}
    console.add_event("a")
    assert console.client.get("/api/events/a/thumbnail").headers["Cross-Origin-Resource-Policy"] == "same-origin"


def test_history_pages_have_each_event_once(console):
    event_ids = [f"{index:03}" for index in range(PAGE_SIZE + 5)]
    for event_id in event_ids:
        console.add_event(event_id, start=1.7e9 + 0.1, has_frames=False)
    first_page = console.client.get("/api/events").json()
    last_event = first_page["events"][-1]
    cursor = {"before_start": last_event["start"], "before_id": last_event["id"]}
    second_page = console.client.get("/api/events", params=cursor).json()
    assert [event["id"] for event in first_page["events"] + second_page["events"]] == event_ids[::-1]
    assert (first_page["has_more"], second_page["has_more"]) == (True, False)


def test_undo_does_not_revert_another_persons_verdict(console):
    console.add_event("a")
    (review,) = console.client.post("/api/events/a/reviews", json={"verdict": "false"}).json()["reviews"]
    console.store.review_event("a", "fire")
    assert console.client.delete(f"/api/events/a/reviews/{review['id']}").status_code == 409
    assert console.store.get_event("a").verdict == "fire"


def test_invalid_requests_get_a_reason_and_change_nothing(console):
    console.add_event("a")
    console.add_camera("north")
    mute = {"camera": "north", "view_key": "", "box": [0, 0, 1, 1], "seconds": 60}
    for path, body, status, reason in (
        ("/api/events/missing", None, 404, "no such event"),
        ("/api/events/a/frame?time=nan", None, 400, "time"),
        ("/api/events?verdict=maybe", None, 400, "verdict"),
        ("/api/events/a/reviews", {"verdict": "maybe"}, 400, "verdict"),
        ("/api/events/a/reviews", {"verdict": "fire", "note": "x" * 2001}, 400, "limit is 2,000"),
        ("/api/mutes", mute | {"box": [0, 0, 640, 480]}, 400, "box"),
        ("/api/mutes", mute | {"seconds": -1}, 400, "seconds"),
        ("/api/mutes", mute | {"camera": "south"}, 404, "south"),
    ):
        response = console.client.request("POST" if body else "GET", path, json=body)
        assert (response.status_code, reason in response.json()["error"]) == (status, True), path
    assert console.client.post("/api/mutes", json=mute | {"note": "x" * 70_000}).status_code == 413
    assert console.store.get_event("a").is_open and not console.store.list_mutes()


def test_damaged_store_is_reported(tmp_path):
    (tmp_path / "events.db").write_bytes(b"not a database" * 100)
    with run_console(tmp_path / "events.db") as console:
        response = console.client.get("/api/status")
    assert response.status_code == 503 and "events.db" in response.json()["error"]


@pytest.mark.parametrize("box", [[0, 0, 1, 1], [630, 470, 650, 490], [0, 0, 640, 480], [5, 5, 5, 5]])
def test_close_up_of_any_box_is_a_thumbnail(box):
    assert decode_image(crop_close_up(encode_frame(True), box), "thumbnail").shape == (108, 144, 3)
