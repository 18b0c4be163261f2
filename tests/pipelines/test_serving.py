"""A trained champion, from the installed package, and the tools' pages, over HTTP. tests/serving has the rest."""

import httpx

from pipelines.workspace.processes import find_free_port


def test_service_matches_detect_and_serves_its_page(demo, photo):
    with (
        demo.start_servers("serve", "--port", "0") as (url,),
        httpx.Client(base_url=url, trust_env=False, timeout=60) as client,
    ):
        report = client.post("/detect", files={"image": photo.read_bytes()}).json()
        assert "page.js" in client.get("/", headers={"Accept": "text/html"}).text
        assert client.get("/page.js").is_success
    assert {"file": str(photo), **report} == demo.run_json("detect", photo)
    assert report["detections"] and "(demo)" in report["model"]


def test_ui_shows_the_runs_and_stops_its_servers(workspace):
    with workspace.start_servers("ui", "--mlflow-port", "0", "--prefect-port", "0", servers=2) as (mlflow, prefect):
        client = httpx.Client(trust_env=False, timeout=60)
        models = client.get(f"{mlflow}/api/2.0/mlflow/registered-models/search").json()["registered_models"]
        assert [model["name"] for model in models] == ["fire-lookout"]
        run = workspace.list_mlflow_runs()[0].info.run_id
        image_response = client.get(
            f"{mlflow}/get-artifact", params={"run_uuid": run, "path": "evaluation/pr_curve.png"}
        )
        assert image_response.content.startswith(b"\x89PNG")
        assert [flow["name"] for flow in client.post(f"{prefect}/api/flows/filter").json()] == ["fire-lookout"]
        assert "<html" in client.get(prefect, follow_redirects=True).text
    for url in (mlflow, prefect):
        port = int(url.rpartition(":")[2])
        assert find_free_port(port) == port
