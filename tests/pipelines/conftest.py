import json
import os
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
from filelock import FileLock

from pipelines.workspace.processes import NO_TELEMETRY
from tests.pipelines.cli_runner import CHECKOUT, TINY, Workspace, build_set_options

os.environ.update(NO_TELEMETRY)

DEMO_NAME = "tour de forêt"


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """Return a function that fills a directory with `build`, unless another xdist worker has, and returns it."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def build_directory(name, build):
        directory, marker = root / name, root / f"{name}.complete"
        with FileLock(root / f"{name}.lock"):
            if not marker.exists():
                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir()
                build(directory)
                marker.touch()
        return directory

    return build_directory


@pytest.fixture(scope="session")
def project(build_once):
    """A copy of the release's source files, since the checkout may be edited while the tests run."""

    def copy_sources(directory):
        for package in ("fire_core", "pipelines"):
            shutil.copytree(CHECKOUT / package, directory / package, ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("pyproject.toml", "dvc.yaml", "README.md", "LICENSE", ".gitignore"):
            shutil.copy(CHECKOUT / name, directory)

    return build_once("project", copy_sources)


@pytest.fixture(scope="session")
def install(tmp_path_factory):
    def install_package(requirement, target=None):
        target = target or tmp_path_factory.mktemp("installed")
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
        subprocess.run([*pip, "--target", target, requirement], check=True, capture_output=True)
        return target

    return install_package


@pytest.fixture(scope="session")
def installed(project, install, build_once, tmp_path_factory):
    """The directory of an installed wheel, built from the source distribution. Every command runs from it."""

    def build_and_install(directory):
        dist = tmp_path_factory.mktemp("dist")
        command = [sys.executable, "-m", "build", "--no-isolation", "-o", dist, project]
        subprocess.run(command, check=True, capture_output=True)
        install(next(dist.glob("*.whl")), directory)

    return build_once("wheel", build_and_install)


@pytest.fixture
def empty(tmp_path, installed):
    root = tmp_path / "empty é"
    root.mkdir()
    return Workspace(root, installed)


@pytest.fixture(scope="session")
def demo(build_once, installed):
    """A workspace after its first run. Tests must not change it."""

    def run_demo(directory):
        workspace = Workspace(directory / DEMO_NAME, installed)
        workspace.root.mkdir()
        (directory / "outcome.json").write_text(
            workspace.run_lookout("run", "--json", *build_set_options(*TINY)).stdout
        )
        workspace.copy_to(directory / "snapshot")

    directory = build_once("first-run", run_demo)
    workspace = Workspace(directory / DEMO_NAME, installed)
    workspace.first_run = json.loads((directory / "outcome.json").read_bytes())
    return workspace


@pytest.fixture
def workspace(demo, tmp_path):
    """A writable copy of `demo`, which also tests a moved workspace."""
    snapshot = Workspace(demo.root.with_name("snapshot"), demo.installed)  # commands in `demo` write temporary files
    return snapshot.copy_to(tmp_path / "moved é")


@pytest.fixture
def photo(demo):
    return min((demo.root / "store/demo/images").iterdir())


@pytest.fixture
def source(tmp_path):
    """A YOLO source of 30 unrelated images, each with one box."""
    directory = tmp_path / "my $(towers) v1.2"
    rng = np.random.default_rng(0)
    for kind in ("images", "labels"):
        (directory / kind).mkdir(parents=True)
    for index in range(30):
        stem = "".join(rng.choice(list("abcdefghijklmnopqrstuvwxyz"), 10))
        image = cv2.resize(rng.integers(0, 256, (8, 8, 3), np.uint8), (96, 64))
        (directory / "images" / f"{stem}.png").write_bytes(cv2.imencode(".png", image)[1].tobytes())
        (directory / "labels" / f"{stem}.txt").write_text(f"{index % 2} 0.5 0.5 0.5 0.5\n")
    (directory / "classes.txt").write_text("smoke\nfire\n")
    return directory
