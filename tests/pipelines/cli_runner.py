"""Running the installed `lookout` command in a workspace directory."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

CHECKOUT = Path(__file__).parents[2]
TINY = [
    "demo.scenes=30",
    "demo.size=64",
    "demo.views=0",
    "size=64",
    "epochs=1",
    "gate.floor=0",
    "gate.min_images=1",
    "models.scout=null",
    "change=null",
    "backbone_weights=random",
]


def build_set_options(*assignments):
    return [part for assignment in assignments for part in ("--set", assignment)]


@dataclass
class Workspace:
    root: Path
    installed: Path  # the directory that holds the two packages

    def build_environment(self, **extra):
        tool_prefixes = ("MLFLOW_", "PREFECT_", "BENTOML_")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(tool_prefixes)}
        # Threads do not speed up such small models, and their spin-waiting is slow on a busy machine.
        overrides = {"PYTHONPATH": str(self.installed), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        overrides["LOOKOUT_NICE"] = "0"  # at a lower priority, the stages would starve beside other tests
        overrides["PATH"] = os.pathsep.join([str(self.installed / "bin"), os.environ["PATH"]])
        return inherited | overrides | extra

    def build_command(self, *arguments):
        return [sys.executable, "-P", "-c", "from pipelines.cli.main import main; main()", *map(str, arguments)]

    def run_command(self, command, status=0, **environment):
        result = subprocess.run(
            command,
            cwd=self.root,
            env=self.build_environment(**environment),
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result

    def run_lookout(self, *arguments, status=0, **environment):
        result = self.run_command(self.build_command(*arguments), status, **environment)
        assert not re.search("Traceback|Warning|INFO|WARNING|leaked", result.stderr), result.stderr
        return result

    def run_json(self, *arguments, **environment):
        return json.loads(self.run_lookout(*arguments, "--json", **environment).stdout)

    def expect_error(self, *arguments, **environment):
        """Run a command that must fail without changing params.yaml, and return its error line."""
        params = self.root / "params.yaml"
        params_before = params.exists() and params.read_bytes()
        stderr = self.run_lookout(*arguments, status=1, **environment).stderr
        errors = [line for line in stderr.splitlines() if line.startswith("error: ")]
        assert (params.exists() and params.read_bytes()) == params_before
        assert len(errors) == 1
        return errors[0]

    def copy_to(self, directory):
        return Workspace(shutil.copytree(self.root, directory, symlinks=True), self.installed)

    def run_dvc(self, *arguments):
        return self.run_command([sys.executable, "-P", "-m", "dvc", *map(str, arguments)]).stdout

    def read_params(self):
        return yaml.safe_load((self.root / "params.yaml").read_bytes())

    def get_mlflow_client(self):
        from mlflow import MlflowClient

        uri = f"sqlite:///{self.root / 'mlflow.db'}"
        return MlflowClient(uri, registry_uri=uri)  # an in-process test may have set the global registry URI

    def list_mlflow_runs(self, experiment="fire-lookout"):
        client = self.get_mlflow_client()
        return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])

    def list_versions(self):
        return sorted(int(entry.version) for entry in self.get_mlflow_client().search_model_versions())

    @contextmanager
    def start_servers(self, *arguments, servers=1):
        """Yield the URLs that a server command prints, and assert that it exits with status 0."""
        command = self.build_command(*arguments)
        with subprocess.Popen(
            command, cwd=self.root, env=self.build_environment(), stdout=subprocess.PIPE, text=True
        ) as app:
            try:
                urls = (url for line in app.stdout for url in re.findall(r"http://127\.0\.0\.1:\d+", line))
                yield [next(urls) for _ in range(servers)]
            finally:
                app.terminate()
        assert app.returncode == 0


def list_trained_models(outcome):
    return [stage.removeprefix("train@") for stage in outcome["stages"] if stage.startswith("train@")]


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
