"""The wheel with the newest releases of its dependencies, as a user without constraints.txt gets them."""

import json
import os
import shutil
import subprocess
import sys

from tests.watching.fake_camera import LEFT, encode_h264, generate_frame, write_fake_bundle
from tests.watching.test_rtsp import RtspCamera, serve_rtsp


def test_unconstrained_install_alerts_on_an_rtsp_stream(project, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    uv = [sys.executable, "-m", "uv", "--no-config", "--system-certs", "--no-python-downloads"]
    for arguments in (
        ["build", "--wheel", "--no-build-isolation", "--python", sys.executable, "--out-dir", ".", project],
        ["venv", "--python", shutil.which("python3.15") or sys.executable, "venv"],
    ):
        subprocess.run([*uv, *arguments], cwd=tmp_path, env=environment, check=True)
    install = ["pip", "install", "--upgrade", "--python", "venv", *tmp_path.glob("*.whl")]
    subprocess.run([*uv, *install], cwd=tmp_path, env=environment, check=True)

    with serve_rtsp(
        RtspCamera, clip=encode_h264([generate_frame(index, smoke=LEFT) for index in range(20)], "h264")
    ) as host:
        address = f"rtsp://admin:hunter2%40@{host}/stream"
        command = ["venv/bin/lookout", "watch", address, "--model", write_fake_bundle(tmp_path / "model"), "--json"]
        with subprocess.Popen(
            ["timeout", "120", *command], cwd=tmp_path, env=environment, stdout=subprocess.PIPE
        ) as watch:
            first_line = watch.stdout.readline()
            watch.terminate()
    assert json.loads(first_line)["label"] == "smoke"
