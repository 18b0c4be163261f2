"""Notifications, against a real SMTP server and loopback receivers that check each service's documented payload."""

import base64
import email
import email.policy
import json
import socket
import ssl
import subprocess
import threading
from contextlib import closing, contextmanager
from email.header import decode_header, make_header
from http.server import ThreadingHTTPServer

import pytest
from aiosmtpd.controller import Controller
from apprise.plugins.discord import NotifyDiscord
from apprise.plugins.slack import NotifySlack
from apprise.plugins.telegram import NotifyTelegram

from fire_core.errors import LookoutError
from fire_core.events.notifications import send_notification
from fire_core.events.settings import NotifySettings
from fire_core.events.store import EventStore
from fire_core.vision.detections import Detections
from fire_core.vision.images import decode_image, encode_image
from fire_core.watching import notifier as notifier_module
from fire_core.watching.alerts import Alert
from fire_core.watching.notifier import Notifier
from fire_core.watching.streams import Frame
from fire_core.watching.tracker import Event
from tests.events.factories import START, build_event
from tests.watching.fake_camera import _Handler, serve_http, wait_until
from tests.watching.landscapes import generate_landscape

JPEG = encode_image(generate_landscape(0, 1280, 720), ".jpg")
CAMERA, LINK = "Côte <b>&@everyone", "http://127.0.0.1:3001/#event=e1"
MESSAGE = {"type": "alert", "title": f"Smoke at {CAMERA}", "text": f"{CAMERA} at noon", "link": LINK}
MESSAGE["snapshot"] = base64.b64encode(JPEG).decode()


class Receiver:
    """Records requests as (path, headers, body), and replies with `get_reply(path)` as JSON."""

    def __init__(self, get_reply=lambda _: {"ok": True}):
        self.requests, self.status, self._get_reply = [], 200, get_reply

    def __call__(self, request):
        status, body = self.status, request.rfile.read(int(request.headers.get("Content-Length", 0)))
        if status == 200:
            self.requests.append((request.path, request.headers, body))
        reply = self._get_reply(request.path)
        request.send_reply(status, reply if isinstance(reply, bytes) else json.dumps(reply).encode())

    def list_titles(self):
        return [json.loads(body)["title"] for _, _, body in self.requests]


def parse_form(headers, body):
    form = email.message_from_bytes(f"Content-Type: {headers['Content-Type']}\r\n\r\n".encode() + body)
    return {
        part.get_param("name", header="Content-Disposition"): part.get_payload(decode=True)
        for part in form.get_payload()
    }


def test_mail_has_the_camera_the_link_and_the_image():
    class Mailbox(list):
        async def handle_DATA(self, server, session, envelope):
            self.append(envelope)
            return "250 OK"

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = Controller(mailbox := Mailbox(), "127.0.0.1", port, ready_timeout=60, server_hostname="localhost")
    server.start()
    try:
        send_notification(f"mailto://127.0.0.1:{port}?from=watch@example.org&to=duty@example.org", MESSAGE, 60)
    finally:
        server.stop()
    [envelope] = mailbox
    mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
    assert (envelope.rcpt_tos, mail["Subject"]) == (["duty@example.org"], MESSAGE["title"])
    body = mail.get_body()
    assert LINK in body.get_content() and (body.get_content_type() == "text/plain" or "<b>" not in body.get_content())
    assert [(part.get_content_type(), part.get_content()) for part in mail.iter_attachments()] == [("image/jpeg", JPEG)]


def test_ntfy_gets_the_image_as_the_body_and_the_text_in_headers():
    with serve_http(receiver := Receiver()) as host:
        send_notification(f"ntfy://{host}/fires?mode=private", MESSAGE, 60)
    [(path, headers, body)] = receiver.requests
    assert (path, body, headers["X-Icon"]) == ("/fires?filename=alert.jpg", JPEG, None)
    title, text = (str(make_header(decode_header(headers[name]))) for name in ("X-Title", "X-Message"))
    assert title == MESSAGE["title"] and LINK in text


def test_slack_bot_posts_the_text_and_uploads_the_image(monkeypatch):
    def get_reply(path):
        fields = {"channel": "C1", "file_id": "F1", "upload_url": f"http://{host}/upload", "files": [{"id": "F1"}]}
        return b"OK - 1" if path == "/upload" else {"ok": True} | fields

    with serve_http(receiver := Receiver(get_reply)) as host:
        monkeypatch.setattr(NotifySlack, "api_url", f"http://{host}/{{}}")
        send_notification("slack://xoxb-1234-1234-abc124/#fires", MESSAGE, 60)
    post, request_url, upload, complete = receiver.requests
    assert (post[0], post[1]["Authorization"]) == ("/chat.postMessage", "Bearer xoxb-1234-1234-abc124")
    assert json.loads(post[2])["channel"] == "#fires" and LINK.encode() in post[2] and b"<b>" not in post[2]
    assert request_url[0] == f"/files.getUploadURLExternal?filename=alert.jpg&length={len(JPEG)}" and JPEG in upload[2]
    assert json.loads(complete[2]) == {"files": [{"id": "F1", "title": "alert.jpg"}], "channel_id": "C1"}


def test_slack_webhook_gets_the_text(monkeypatch):
    with serve_http(receiver := Receiver(lambda _: b"ok")) as host:
        monkeypatch.setattr(NotifySlack, "webhook_url", f"http://{host}/services")
        send_notification("slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ", MESSAGE, 60)
    [(path, _, body)] = receiver.requests
    assert path == "/services/T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ"
    assert LINK in json.loads(body)["attachments"][0]["text"]


def test_discord_gets_the_text_without_mentions_and_the_image(monkeypatch):
    with serve_http(receiver := Receiver()) as host:
        monkeypatch.setattr(NotifyDiscord, "notify_url", f"http://{host}/api/webhooks")
        send_notification(f"discord://{'1' * 18}/{'t' * 64}", MESSAGE, 60)
    (path, _, body), (_, headers, form) = receiver.requests
    payload = json.loads(body)
    assert path.startswith(f"/api/webhooks/{'1' * 18}/{'t' * 64}") and LINK in payload["content"]
    assert payload["allowed_mentions"]["parse"] == [] and parse_form(headers, form)["files[0]"] == JPEG


def test_telegram_gets_a_photo_with_an_escaped_caption(monkeypatch):
    with serve_http(receiver := Receiver()) as host:
        monkeypatch.setattr(NotifyTelegram, "notify_url", f"http://{host}/bot")
        send_notification("tgram://123456789:abcdefg_hijklmnop/42", MESSAGE, 60)
    [(path, headers, body)] = receiver.requests
    form = parse_form(headers, body)
    assert (path, form["chat_id"], form["photo"]) == ("/bot123456789:abcdefg_hijklmnop/sendPhoto", b"42", JPEG)
    assert form["parse_mode"] == b"HTML" and b"&lt;b&gt;&amp;" in form["caption"] and LINK.encode() in form["caption"]


@contextmanager
def serve_https(handle_request, directory):
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost -keyout key -out crt"
    subprocess.run(["openssl", *options.split()], cwd=directory, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "crt", directory / "key")
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.socket, server.handle_request_callback = context.wrap_socket(server.socket, True), handle_request
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_teams_gets_an_adaptive_card_with_the_image_within_its_size_limit(tmp_path):
    with serve_https(receiver := Receiver(), tmp_path) as host:
        send_notification(f"workflows://{host}/1234/signature?verify=no", MESSAGE, 60)
    [(path, _, body)] = receiver.requests
    [card] = json.loads(body)["attachments"]
    assert path.startswith("/workflows/1234/triggers/manual/paths/invoke?") and len(body) < 28_000
    assert card["contentType"] == "application/vnd.microsoft.card.adaptive"
    _, text, image = card["content"]["body"]
    prefix, encoded = image["url"].split(",")
    assert text["inlines"][0]["text"] == MESSAGE["text"] and prefix == "data:image/jpeg;base64"
    assert [(action["type"], action["url"]) for action in card["content"]["actions"]] == [("Action.OpenUrl", LINK)]
    assert decode_image(base64.b64decode(encoded), "card").shape[1] >= 320


def test_error_response_gives_the_status_and_not_the_url():
    with serve_http(receiver := Receiver()) as host, pytest.raises(LookoutError) as error:
        receiver.status = 403
        send_notification(f"ntfy://{host}/hunter2?mode=private", MESSAGE, 60)
    assert str(error.value) == "ntfy responded with status 403"


def build_alert(event_id):
    event = Event("detector", Detections.from_arrays([[1, 2, 30, 40]], [0]))
    return Alert(event_id, Frame(START, generate_landscape(0)), event, "fake", event_id=event_id)


def test_unacknowledged_event_is_sent_again_after_an_outage_and_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr(notifier_module, "_POLL_SECONDS", 0.01)
    store, receiver = EventStore(tmp_path / "events.db"), Receiver()
    receiver.status = 503
    with serve_http(receiver) as host:
        settings = NotifySettings(notify=f"json://{host}/", remind_after=0.05, reminders=2)
        with monkeypatch.context() as patch:
            patch.setattr(notifier_module, "_POLL_SECONDS", 600)
            with closing(Notifier(settings, store, tmp_path / "outbox", tmp_path / "reminders")) as notifier:
                notifier.start_reminders()
                for event_id in ("seen", "dismissed", "missed"):
                    store.save_event(build_event(event_id))
                    notifier.report_alert(build_alert(event_id), b"")
        store.acknowledge_event("seen")
        store.review_event("dismissed", "false")
        receiver.status = 200
        with closing(Notifier(settings, store, tmp_path / "outbox", tmp_path / "reminders")) as notifier:
            notifier.start_reminders()
            wait_until(lambda: not list(tmp_path.glob("reminders/*/*")) and len(receiver.requests) >= 5)
    expected = ["Not acknowledged: Smoke at missed"] * 2 + [
        f"Smoke at {name}" for name in ("dismissed", "missed", "seen")
    ]
    assert sorted(receiver.list_titles()) == expected
    store.close()


def test_camera_failures_are_sent_and_dark_states_are_not(tmp_path):
    with serve_http(receiver := Receiver()) as host:
        settings, previous = NotifySettings(notify=f"json://{host}/"), "ok"
        with closing(Notifier(settings, EventStore(tmp_path / "events.db"), tmp_path, tmp_path)) as notifier:
            for state in ("dark", "ok", "dead", "dark", "ok", "frozen", "ok"):
                notifier.report_state("north", state, f"no longer {previous}" if state == "ok" else state)
                previous = state
            wait_until(lambda: len(receiver.requests) >= 4)
    assert receiver.list_titles() == [f"Camera north: {state}" for state in ("dead", "dark", "frozen", "ok")]
