import errno
import json
import threading
import time
from contextlib import closing

import pytest

from fire_core.fingerprint import compute_digest
from fire_core.watching import outbox as outbox_module
from fire_core.watching.outbox import Outbox
from fire_core.webhook import WebhookTimeoutError, post_json
from tests.watching.fake_camera import Receiver, serve_http, wait_until


def get_numbers(receiver):
    return [message["number"] for message in receiver.messages]


def test_alerts_survive_a_restart_newest_first_and_reach_only_their_receiver(tmp_path):
    receiver, other = Receiver(503), Receiver()
    with serve_http(receiver) as host, serve_http(other) as other_host:
        with closing(Outbox(tmp_path, f"http://{host}/secret")) as outbox:
            for number in range(3):
                outbox.put_message({"type": "alert", "number": number})
        assert not any(b"secret" in file.read_bytes() for file in tmp_path.glob("*/*"))
        Outbox(tmp_path, f"http://{other_host}/").close()
        receiver.status = 200
        with closing(Outbox(tmp_path, f"http://{host}/secret")):
            wait_until(lambda: len(receiver.messages) == 3)
    assert (get_numbers(receiver), other.attempt_count, list(tmp_path.glob("*/*.json"))) == ([2, 1, 0], 0, [])


def test_rejected_or_corrupt_message_blocks_no_other(tmp_path):
    receiver = Receiver()
    with serve_http(receiver) as host, closing(Outbox(tmp_path, f"http://{host}/")) as outbox:
        (next(tmp_path.iterdir()) / "1-alert.json").write_text("{")
        outbox.put_message({"type": "alert", "number": 0, "status": 413})
        outbox.put_message({"type": "alert", "number": 1})
        wait_until(lambda: get_numbers(receiver) == [1])
    assert len(list(tmp_path.glob("*/*.json"))) == 1


def test_unresponsive_receiver_does_not_block_and_newest_alerts_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(outbox_module, "MAX_MESSAGES", 3)
    receiver, requested, released = Receiver(), threading.Event(), threading.Event()

    def block_request(request):
        requested.set()
        released.wait(90)
        receiver(request)

    with serve_http(block_request) as host, closing(Outbox(tmp_path, f"http://{host}/")) as outbox:
        for number, kind in enumerate(["alert"] * 6 + ["camera"] * 2):
            outbox.put_message({"type": kind, "number": number})
            requested.wait(90)
        assert len(list(tmp_path.glob("*/*.json"))) == 3
        released.set()
        wait_until(lambda: {3, 4, 5} <= set(get_numbers(receiver)))
    assert not list(tmp_path.glob("*/*.json"))


def test_a_full_disk_does_not_stop_an_alert(tmp_path, monkeypatch):
    def raise_disk_full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(outbox_module, "open_atomic", raise_disk_full)
    receiver = Receiver()
    with serve_http(receiver) as host, closing(Outbox(tmp_path, f"http://{host}/")) as outbox:
        outbox.put_message({"type": "alert", "number": 7})
        wait_until(lambda: receiver.messages)
    assert get_numbers(receiver) == [7]


def write_stored_message(root, url, sequence_number, message):
    """Write `message` in the format of release 0.3.0."""
    directory = root / compute_digest(url.encode())
    directory.mkdir(exist_ok=True)
    (directory / f"{sequence_number}-{message['type']}.json").write_text(json.dumps({"id": "stored"} | message))


def test_new_alert_is_sent_before_a_backlog_of_rejected_messages(tmp_path, monkeypatch):
    monkeypatch.setattr(outbox_module, "CLOSE_TIMEOUT_SECONDS", 0)
    receiver = Receiver()
    with serve_http(receiver) as host:
        for index in range(900):
            write_stored_message(tmp_path, f"http://{host}/", index, {"type": "alert", "status": 400})
        with closing(Outbox(tmp_path, f"http://{host}/")) as outbox:
            wait_until(lambda: receiver.attempt_count)
            attempt_count = receiver.attempt_count
            outbox.put_message({"type": "alert", "number": 1})
            wait_until(lambda: receiver.messages)
            assert receiver.attempt_count - attempt_count < 20


def test_slow_response_delays_no_other_alert_and_causes_no_duplicate(tmp_path):
    received, released = [], threading.Event()

    def handle_request(request):
        received.append(json.loads(request.rfile.read(int(request.headers["Content-Length"])))["number"])
        released.wait(90)
        request.send_reply(content=b"")

    with serve_http(handle_request) as host, closing(Outbox(tmp_path, f"http://{host}/")) as outbox:
        for number in range(8):
            outbox.put_message({"type": "alert", "number": number})
        wait_until(lambda: len(received) == 8, 25)
        released.set()
    assert sorted(received) == list(range(8)) and not list(tmp_path.glob("*/*.json"))


@pytest.mark.parametrize("endless_part", ["headers", "body"])
def test_endless_response_ends_the_attempt_and_closes_the_socket(endless_part):
    disconnected = threading.Event()

    def handle_request(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\n" + (b"\r\n" if endless_part == "body" else b"X-Padding: "))
        try:
            while True:
                request.wfile.write(b"x")
                time.sleep(0.02)
        finally:
            disconnected.set()

    with serve_http(handle_request) as host:
        if endless_part == "body":
            post_json(f"http://{host}/", {})
        else:
            with pytest.raises(WebhookTimeoutError):
                post_json(f"http://{host}/", {}, timeout=1)
        assert disconnected.wait(30)


def test_stored_message_with_a_non_utf8_camera_name_is_delivered(tmp_path):
    receiver = Receiver()
    with serve_http(receiver) as host:
        write_stored_message(tmp_path, f"http://{host}/", 1, {"type": "alert", "camera": "s\udcfcd-\xe9"})
        Outbox(tmp_path, f"http://{host}/").close()
    assert receiver.messages == [{"id": "stored", "type": "alert", "camera": "s?d-\xe9"}]


def test_states_arrive_in_order_after_an_outage_and_a_clock_set_back(tmp_path):
    receiver, future_ns = Receiver(503), time.time_ns() + 3600 * 10**9
    with serve_http(receiver) as host:
        url = f"http://{host}/"
        write_stored_message(tmp_path, url, future_ns, {"type": "camera", "camera": "north", "state": "dead"})
        with closing(Outbox(tmp_path, url)) as outbox:
            outbox.put_message({"type": "camera", "camera": "north", "state": "ok"})
        receiver.status = 200
        Outbox(tmp_path, url).close()
    assert [message["state"] for message in receiver.messages] == ["dead", "ok"]


def test_rejected_state_neither_blocks_nor_follows_a_later_one(tmp_path):
    receiver = Receiver()
    with serve_http(receiver) as host, closing(Outbox(tmp_path, f"http://{host}/")) as outbox:
        outbox.put_message({"type": "camera", "camera": "north", "state": "dead", "status": 400})
        outbox.put_message({"type": "camera", "camera": "north", "state": "ok"})
        wait_until(lambda: not list(tmp_path.glob("*/*.json")))
    assert [message["state"] for message in receiver.messages] == ["ok"]


def test_two_outboxes_on_one_directory_deliver_each_message_once(tmp_path):
    receiver = Receiver()
    with serve_http(receiver) as host:
        url = f"http://{host}/"
        for number in range(10):
            write_stored_message(tmp_path, url, number, {"type": "alert", "number": number})
        with closing(Outbox(tmp_path, url)), closing(Outbox(tmp_path, url)):
            wait_until(lambda: not list(tmp_path.glob("*/*.json")))
    assert sorted(get_numbers(receiver)) == list(range(10))
