"""Loopback, the token, and browsers."""

import asyncio
import json
import shutil
import subprocess
import sys

import httpx
import psutil
import pytest
from starlette.responses import Response

from fire_core.errors import LookoutError
from pipelines.serving.bento import build_launch_command
from pipelines.serving.middleware import AuthMiddleware, read_token
from tests.serving import fake_model

FILES = {"image": fake_model.encode_image(fake_model.draw_scene())}
TOKEN = "0123456789abcdef"
OTHER_ADDRESS = "192.0.2.1"  # reserved for documentation, and only ever used inside a namespace of our own

_REMOTE_CLIENT_PROGRAM = f"""
import json, os, subprocess, sys, httpx
with subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE, text=True) as server:
    try:
        first_line = server.stdout.readline()
        tokens = [{{}}, {{"Authorization": "Bearer {TOKEN}"}}]
        client = httpx.Client(base_url="http://{OTHER_ADDRESS}:3000", trust_env=False, timeout=120)
        responses = [client.get("/model", headers=headers) for headers in tokens]
        print(json.dumps([first_line, *(response.status_code for response in responses)]))
    finally:
        server.terminate()
"""


@pytest.fixture(scope="module")
def network_namespace():
    """A command prefix that runs the command in its own isolated network namespace."""
    setup = f'ip link set lo up && ip address add {OTHER_ADDRESS}/32 dev lo && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--net", "sh", "-c", setup, "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare, ip and the right to make a network namespace")
    return prefix


def test_servers_bind_only_loopback(service, token_service):
    for server in (service, token_service):
        processes = [parent := psutil.Process(server.process.pid), *parent.children(recursive=True)]
        assert {socket.laddr.ip for process in processes for socket in process.net_connections()} == {"127.0.0.1"}


def test_serve_opens_its_http_port_and_no_other(service):
    processes = [parent := psutil.Process(service.process.pid), *parent.children(recursive=True)]
    sockets = [socket for process in processes for socket in process.net_connections("all") if socket.laddr]
    assert {socket.laddr for socket in sockets} == {("127.0.0.1", service.client.base_url.port)}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8080"}, 200),
        ({"Host": "[::1]:3000"}, 200),
        ({"Host": "LocalHost:8080", "Origin": "http://localhost:8080"}, 200),
        ({"Host": "rebound.example:3000", "Origin": "http://rebound.example:3000"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Host": "localhost.example"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"X-Forwarded-For": OTHER_ADDRESS}, 403),
    ],
)
def test_without_token_only_same_origin_loopback_requests_are_served(service, headers, status):
    response = service.client.post("/detect", files=FILES, headers=headers)
    assert response.status_code == status and (status == 200 or "LOOKOUT_TOKEN" in response.json()["error"])


def test_token_is_required_except_for_health_checks_and_page(token_service):
    with httpx.Client(base_url=token_service.url, trust_env=False, timeout=120) as anonymous_client:
        for invalid_header in (
            "Bearer",
            f"Basic {token_service.token}",
            f"Bearer {token_service.token}x",
            f"Bearer {token_service.token[:-1]}",
            "é",
        ):
            response = anonymous_client.post("/detect", files=FILES, headers={"Authorization": invalid_header.encode()})
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
        for path in ("/", "/model", "/metrics", "/docs.json", "/schema.json"):
            assert (anonymous_client.get(path).status_code, token_service.client.get(path).status_code) == (401, 200)
        assert anonymous_client.get("/readyz").is_success and anonymous_client.get("/livez").is_success
        assert "fake" not in anonymous_client.get("/", headers={"Accept": "text/html"}).raise_for_status().text
    assert token_service.client.post("/detect", files=FILES, headers={"Host": "tower.example"}).is_success
    assert token_service.token not in token_service.output.read_text()


def test_middleware_rejects_non_loopback_connections_without_token():
    async def get_status(server, client):
        transport = httpx.ASGITransport(AuthMiddleware(Response(), frozenset()), client=(client, 1))  # opens no socket
        async with httpx.AsyncClient(transport=transport, headers={"Host": "localhost"}) as http_client:
            return (await http_client.get(f"http://{server}/model")).status_code

    address_pairs = [("127.0.0.1", "127.0.0.1"), (OTHER_ADDRESS, "127.0.0.1"), ("127.0.0.1", OTHER_ADDRESS)]
    assert [asyncio.run(get_status(*pair)) for pair in address_pairs] == [200, 403, 403]


def test_serve_needs_a_token_for_another_address(workspace, service, network_namespace, tmp_path):
    command = workspace.build_command("serve", "--host", "0.0.0.0")
    assert "needs a token" in workspace.run_command([*network_namespace, *command], status=1).stderr
    (tmp_path / "token").write_text(TOKEN)
    client_command = [sys.executable, "-c", _REMOTE_CLIENT_PROGRAM, *command, "--token-file", tmp_path / "token"]
    first_line, *statuses = json.loads(workspace.run_command([*network_namespace, *client_command]).stdout)
    assert statuses == [401, 200] and "other addresses" in first_line


@pytest.mark.parametrize(("options", "variables"), [(["--host", "::"], {}), ([], {"BENTOML_CONTAINERIZED": "true"})])
def test_standalone_bento_needs_a_token_for_another_address(standalone_bento, network_namespace, options, variables):
    command, environment = standalone_bento
    result = subprocess.run(
        [*network_namespace, *command, *options], env=environment | variables, capture_output=True, timeout=180
    )
    assert result.returncode == 1 and b"needs a token" in result.stderr and b"Traceback" not in result.stderr


def test_launcher_needs_a_token_for_another_address(standalone_bento, bento, network_namespace):
    command = [*network_namespace, *build_launch_command(bento), "--host", "0.0.0.0"]
    result = subprocess.run(command, env=standalone_bento[1], capture_output=True, timeout=180)
    assert result.returncode == 1 and b"needs a token" in result.stderr and b"Traceback" not in result.stderr


@pytest.mark.parametrize("content", [TOKEN, f"{TOKEN}\n", f"\ufeff {TOKEN}\r\n\r\n"])
def test_token_file_ignores_bom_and_whitespace(tmp_path, content):
    (tmp_path / "token").write_bytes(content.encode())
    assert read_token(tmp_path / "token") == TOKEN


@pytest.mark.parametrize("content", [b"", b"hunter2", b"two words, long enough", TOKEN.encode("utf-16")])
def test_empty_or_short_token_is_an_error(tmp_path, content):
    (tmp_path / "token").write_bytes(content)
    with pytest.raises(LookoutError, match="16 or more"):
        read_token(tmp_path / "token")
