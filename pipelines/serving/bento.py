"""Building a bundle into a bento, and exporting and starting one."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from fire_core.errors import LookoutError
from fire_core.fingerprint import compute_digest, fingerprint_code
from fire_core.inference.bundle import Bundle
from fire_core.inference.file_names import SIGNATURES_FILE
from fire_core.logs import log_message
from fire_core.storage import get_temporary_path, open_atomic
from pipelines.serving.bundle_archive import list_bundle_files
from pipelines.serving.provenance import get_run_id
from pipelines.serving.status_messages import MONITORING_DIRECTORY_VARIABLE
from pipelines.workspace import layout
from pipelines.workspace.errors import TransientError
from pipelines.workspace.files import write_json
from pipelines.workspace.parent_death import bind_to_parent
from pipelines.workspace.processes import Server, build_module_command, start_server

BENTO_NAME = "fire-lookout"
RUNTIME_PACKAGES = (
    "numpy",
    "opencv-python-headless",
    "openvino",
    "openvino-telemetry",
    "pillow",
    "pydantic",
    "rich",
    "simplejpeg",
)

# BentoML pins itself. It does not require uvloop, and accepts older releases of the rest than the service works with.
_SERVICE_PACKAGES = ("fastapi", "prometheus-client", "python-multipart", "starlette", "uvicorn", "uvloop")
_LATEST_TAG = f"{BENTO_NAME}:latest"
_BASE_IMAGE = f"python:{sys.version_info.major}.{sys.version_info.minor}-slim"
_SOURCE_ROOT = Path(__file__).parents[2]
_SERVING_DIRECTORY = Path(__file__).parent
_EXCLUDED_MODULES = {"bento.py", "model_sync.py", "supervisor.py"}  # they import what a bento lacks


def compute_bento_tag(bundle: Bundle) -> str:
    """Return a tag that changes with the model, and with the code and package versions that run it."""
    service_files = _list_service_files()
    code_hash = fingerprint_code(*(f"pipelines.serving.{file.stem}" for file in service_files if file.suffix == ".py"))
    contents = [file.read_bytes() for file in list_bundle_files(bundle.directory) + service_files]
    digest = compute_digest(*contents, code_hash, *_list_pinned_requirements(), version("bentoml"), _BASE_IMAGE)
    return f"{BENTO_NAME}:v{bundle.info.version}{'-demo' if bundle.info.demo else ''}-{digest[:8]}"


def get_bento_directory(tag: str) -> Path:
    """Return the directory of the bento `tag` in the workspace's store."""
    return Path(os.environ["BENTOML_HOME"], "bentos", *tag.split(":"))


def ensure_bento(bundle: Bundle) -> str:
    """Build the bundle's bento unless the store has it, and return its tag. An existing `latest` does not move."""
    tag = compute_bento_tag(bundle)
    if not (get_bento_directory(tag) / "bento.yaml").exists():
        log_message(f"Building the bento {tag}")
        _build_bento(bundle, tag)
        if not _read_latest_tag():
            set_latest_bento(tag)
    return tag


def _build_bento(bundle: Bundle, tag: str) -> None:
    """Build in a temporary store and move the result into the real one, since a build moves its store's `latest`."""
    home, directory = Path(os.environ["BENTOML_HOME"]), get_bento_directory(tag)
    build_home = get_temporary_path(home / "build")
    directory.parent.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory() as context:
            _write_build_context(Path(context), bundle)
            # `bentoml.build()` would import the context's copy of `pipelines` into this process.
            _run_bentoml(["build", "--version", tag.partition(":")[2]], tag, context, build_home)
        if not (directory / "bento.yaml").exists():  # another command may have built it meanwhile
            shutil.rmtree(directory, ignore_errors=True)
            (build_home / directory.relative_to(home)).rename(directory)
    finally:
        shutil.rmtree(build_home, ignore_errors=True)


def set_latest_bento(tag: str) -> None:
    """Make `fire-lookout:latest` resolve to `tag`. BentoML has no API for this, and picks the newest build."""
    if _read_latest_tag() != tag:
        with open_atomic(get_bento_directory(_LATEST_TAG)) as file:
            file.write(tag.partition(":")[2].encode())


def export_bento(tag: str, destination: str) -> None:
    """Write `tag` to the directory or fsspec URL `destination`, under its version's name and then as `latest`."""
    import fsspec

    with tempfile.TemporaryDirectory() as temporary_directory:
        archive = Path(temporary_directory, "export.bento")
        _run_bentoml(["export", tag, str(archive)], tag, temporary_directory)
        content = archive.read_bytes()
    try:
        filesystem, directory = fsspec.url_to_fs(destination)
        for name in (tag, _LATEST_TAG):
            path = f"{directory.rstrip('/')}/{name.replace(':', '-')}.bento"
            if "file" in filesystem.protocol:
                with open_atomic(Path(path)) as file:
                    file.write(content)
            else:
                filesystem.pipe_file(path, content)  # an object store publishes an object only when it is complete
    except Exception as error:  # each fsspec backend has its own exception types
        # Neither the URL nor the backend's message is shown, since both can contain credentials.
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise TransientError(f"bento_export: {tag} could not be written there ({reason})") from error


@contextmanager
def start_bento(tag: str, port: int) -> Iterator[Server]:
    """Start the bento on loopback with default settings: its own model, on the CPU, with no token."""
    command = build_launch_command(get_bento_directory(tag))
    with tempfile.TemporaryDirectory() as monitoring_directory:
        variables = {name: "" for name in os.environ if name.startswith("LOOKOUT_")}
        variables[MONITORING_DIRECTORY_VARIABLE] = monitoring_directory
        with start_server("BentoML", command, port, "/readyz", variables) as server:
            yield server


def build_launch_command(bento_directory: Path) -> list[str]:
    """Return the command that serves `bento_directory`. It accepts --host and --port."""
    return [sys.executable, "-P", str(bento_directory.absolute() / "src/pipelines/serving/launch.py")]


def _list_pinned_requirements() -> list[str]:
    return [f"{name}=={version(name)}" for name in (*RUNTIME_PACKAGES, *_SERVICE_PACKAGES)]


def _list_service_files() -> list[Path]:
    modules = [file for file in _SERVING_DIRECTORY.glob("*.py") if file.name not in _EXCLUDED_MODULES]
    return sorted([_SERVING_DIRECTORY.parent / "__init__.py", *modules, *_SERVING_DIRECTORY.glob("page/*")])


def _write_build_context(context: Path, bundle: Bundle) -> None:
    """Copy the code and the bundle to `context`. Via BentoML's model store, a build could take another version."""
    shutil.copytree(bundle.directory, context / "bundle", ignore=shutil.ignore_patterns(SIGNATURES_FILE))
    shutil.copytree(_SOURCE_ROOT / "fire_core", context / "fire_core", ignore=shutil.ignore_patterns("__pycache__"))
    for file in _list_service_files():
        destination = context / file.relative_to(_SOURCE_ROOT)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, destination)
    info = bundle.info
    labels = {"architecture": info.architecture, "demo": str(info.demo).lower(), "data_hash": info.data_hash}
    labels |= {"run_id": run_id} if (run_id := get_run_id(info)) else {}
    build_options = {
        "service": "pipelines.serving.service:FireLookout",
        "name": BENTO_NAME,
        "description": f"Finds forest smoke and fire with {info.name}.",
        "labels": labels,
        "exclude": ["__pycache__/"],
        # BentoML's default image, named explicitly: without base_image it rejects any Python newer than its own list.
        "docker": {"base_image": _BASE_IMAGE},
        # Locking needs a package index. The versions that were scored are pinned instead.
        "python": {"packages": _list_pinned_requirements(), "lock_packages": False},
    }
    write_json(context / "bentofile.yaml", build_options)


def _read_latest_tag() -> str | None:
    path = get_bento_directory(_LATEST_TAG)
    return f"{BENTO_NAME}:{path.read_text(encoding='utf-8').strip()}" if path.is_file() else None


def _run_bentoml(arguments: list[str], tag: str, working_directory: str, home: Path | None = None) -> None:
    """Run a `bentoml` subcommand on the store `home`, or else the workspace's. Raise LookoutError if it fails."""
    log_path = layout.LOGS / f"bento-{arguments[0]}.log"
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with log_path.open("wb") as output:
        result = subprocess.run(
            bind_to_parent([*build_module_command("bentoml"), *arguments]),
            cwd=working_directory,
            env=os.environ | {"BENTOML_HOME": str(Path(home or os.environ["BENTOML_HOME"]).resolve())},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    if result.returncode:
        raise LookoutError(f"`bentoml {arguments[0]}` failed for {tag}; see {log_path}")
