"""Restart and graceful shutdown of `lookout serve`."""

import json
import signal
import socket
from http.client import HTTPConnection

import psutil

from tests.serving import fake_model
from tests.serving.conftest import run_service

IMAGE = fake_model.encode_image(fake_model.draw_scene())


def test_killed_service_is_restarted(service):
    for count, signal_number in enumerate((signal.SIGKILL, signal.SIGTERM), 1):
        (worker,) = psutil.Process(service.process.pid).children()
        worker.send_signal(signal_number)
        service.wait_until(lambda count=count: service.output.read_text().count("starting it again") == count)
        service.wait_until(service.is_ready)
        assert service.detect(IMAGE).json()["model"] == "fake v1"


def test_shutdown_completes_requests_in_progress(workspace, tmp_path):
    form = b'--b\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n' + IMAGE + b"\r\n--b--\r\n"

    def is_closed():
        with socket.socket() as probe:
            return probe.connect_ex(address) != 0

    def generate_chunks():
        yield form[:100]
        service.wait_until(lambda: 'in_progress{endpoint="/detect"' in service.client.get("/metrics").text)
        service.process.terminate()
        service.wait_until(is_closed)
        yield form[100:]

    with run_service(
        workspace.build_command("serve"), workspace.root, workspace.build_environment(), tmp_path / "output"
    ) as service:
        connection = HTTPConnection(*(address := ("127.0.0.1", service.client.base_url.port)), timeout=120)
        connection.request("POST", "/detect", generate_chunks(), {"Content-Type": "multipart/form-data; boundary=b"})
        assert len(json.load(connection.getresponse())["detections"]) == 3
        service.process.wait(60)
