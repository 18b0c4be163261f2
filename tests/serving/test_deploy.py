"""The Kubernetes manifest and the Prometheus alert rules in deploy/."""

import re
import shutil
import subprocess
from pathlib import Path

import httpx
import kubernetes_validate
import pytest
import yaml

from tests.serving.fake_model import draw_scene, encode_image

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"
ALERT_RULES = DEPLOY_DIRECTORY / "alerts.yaml"
RESOURCES = list(yaml.safe_load_all((DEPLOY_DIRECTORY / "kubernetes.yaml").read_text()))
CONTAINER = RESOURCES[0]["spec"]["template"]["spec"]["containers"][0]
DETECT_LABELS = 'job="fire-lookout",endpoint="/detect"'
# For each alert, the series and their values, one a minute, that must trigger it and no other.
FAULTS = {
    "LookoutDown": {'up{job="fire-lookout"}': "0x60"},
    "LookoutErrors": {f'bentoml_service_request_total{{{DETECT_LABELS},http_response_code="503"}}': "0+10x60"},
    "LookoutSlow": {'lookout_detect_seconds_bucket{le="1.0"}': "0+30x60"},
    "LookoutChampionFailing": {"lookout_champion_failing": "1x60"},
    "LookoutCameraDrift": {'lookout_camera_drift{camera="north"}': "1x60"},
    "LookoutCameraSilent": {'lookout_camera_frames_total{camera="north"}': "5x60"},
    "LookoutCameraLimit": {"lookout_camera_untracked_frames_total": "0+1x60"},
}
HEALTHY_SERIES = {
    'up{job="fire-lookout"}': "1x60",
    f'bentoml_service_request_total{{{DETECT_LABELS},http_response_code="200"}}': "0+60x60",
    f'bentoml_service_request_total{{{DETECT_LABELS},http_response_code="503"}}': "0+1x60",
    **{f'lookout_detect_seconds_bucket{{le="{bound}"}}': "0+60x60" for bound in ("1.0", "2.5", "+Inf")},
    "lookout_champion_failing": "0x60",
    'lookout_camera_drift{camera="north"}': "0x60",
    'lookout_camera_frames_total{camera="north"}': "0+1x60",
    "lookout_camera_untracked_frames_total": "0x60",
}


@pytest.mark.parametrize("resource", RESOURCES, ids=lambda resource: resource["kind"])
def test_manifest_matches_kubernetes_schema(resource):
    version = kubernetes_validate.latest_version()
    kubernetes_validate.validate(resource, version, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(resource | {"spec": resource["spec"] | {"misspelt": 1}}, version, strict=True)


def test_manifest_command_matches_containerfile(bento):
    containerfile = (bento / "env/docker/Dockerfile").read_text()
    python, _, launcher = CONTAINER["command"]
    bento_path = re.search(r"ARG BENTO_PATH=(\S+)", containerfile)[1]
    assert (bento / Path(launcher).relative_to(bento_path)).is_file()
    assert str(Path(python).parent) in containerfile and "BENTO_USER_UID=1034" in containerfile


def test_probes_need_no_token(token_service):
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert httpx.get(token_service.url + CONTAINER[probe]["httpGet"]["path"], trust_env=False).is_success


def test_alert_rules_use_metrics_that_the_service_exports(service):
    service.detect(encode_image(draw_scene()), camera="rules").raise_for_status()
    exported_names = set(re.findall(r"^\w+", service.client.get("/metrics").text, re.MULTILINE))
    assert set(re.findall(r"\b(?:lookout|bentoml)_\w+", ALERT_RULES.read_text())) <= exported_names


@pytest.mark.skipif(not shutil.which("promtool"), reason="there is no promtool on PATH")
def test_each_alert_fires_for_its_fault_alone(tmp_path):
    assert [rule["alert"] for rule in yaml.safe_load(ALERT_RULES.read_text())["groups"][0]["rules"]] == list(FAULTS)
    cases = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in (HEALTHY_SERIES | fault).items()],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "50m",
                    "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
                }
            ],
        }
        for alert, fault in (FAULTS | {None: {}}).items()
    ]
    (tmp_path / "cases.yaml").write_text(yaml.safe_dump({"rule_files": [str(ALERT_RULES)], "tests": cases}))
    for arguments in (["check", "rules", ALERT_RULES], ["test", "rules", tmp_path / "cases.yaml"]):
        result = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
