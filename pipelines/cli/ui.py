"""`lookout ui`."""

import os
from contextlib import ExitStack

from pipelines.cli.options import Port
from pipelines.cli.schedule import get_scheduler_ui_url


def serve_ui(mlflow_port: Port = 5000, prefect_port: Port = 4200) -> None:
    """Serve the MLflow and Prefect UIs on loopback."""
    from pipelines.orchestration.server import start_prefect
    from pipelines.tracking.client import start_mlflow_server
    from pipelines.tracking.runs import Tracker
    from pipelines.workspace.lifecycle import require_workspace
    from pipelines.workspace.processes import find_free_port, supervise_servers

    require_workspace()
    with ExitStack() as stack:
        servers = []
        start_paths = {}
        if os.environ.get("MLFLOW_TRACKING_URI"):
            print("MLflow: on the server that MLFLOW_TRACKING_URI names")
        else:
            servers.append(stack.enter_context(start_mlflow_server(find_free_port(mlflow_port))))
            # By default, MLflow shows its view for language models, which hides the model registry.
            start_paths[servers[-1].name] = (
                f"/#/experiments/{Tracker().experiment_id}/runs?workflowType=machine_learning"
            )
        if os.environ.get("PREFECT_API_URL"):
            print("Prefect: on the server that PREFECT_API_URL names")
        elif scheduler_url := get_scheduler_ui_url():
            print(f"Prefect: {scheduler_url}, served by `lookout schedule`", flush=True)
        else:
            servers.append(stack.enter_context(start_prefect(find_free_port(prefect_port), ui=True)))
        for server in servers:
            server.wait_until_ready()
            print(f"{server.name}: {server.url}{start_paths.get(server.name, '')}", flush=True)
        if servers:
            print("Ctrl-C stops them.", flush=True)
            supervise_servers(*servers)
