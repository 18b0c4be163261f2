"""Creating a workspace in the current directory, updating its generated files, and its file locks."""

import os
import shlex
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

import fire_core
from fire_core.errors import LookoutError
from fire_core.fingerprint import compute_digest
from pipelines.workspace import fork_server, layout
from pipelines.workspace.errors import WorkspaceBusyError
from pipelines.workspace.files import is_within, read_json, write_json, write_link, write_text
from pipelines.workspace.graph_upgrade import upgrade_edited_graph
from pipelines.workspace.processes import build_activation_script, build_module_command

FORMAT_VERSION = 1

_PACKAGE = Path(__file__).parents[1]
_STAGE_SCRIPT = layout.STATE / "stage"
_CODE_LINKS = layout.STATE / "code"
_GIT_IGNORED = (
    # DVC adds its own files to .gitignore only if the git repository existed first.
    "/.dvc/cache/",
    "/.dvc/config.local",
    "/.dvc/tmp/",
    "/.lookout/",
    "/cameras.yaml",
    "/dvc_plots/",
    "/mlflow.db*",
    "/mlruns/",
    "/models/",
    "/prefect.toml",
    "/recorded-footage/",
    "/verdicts/",
    "/store/?*",  # with /store/*, DVC would treat the directory itself as ignored and never push the inputs
    "!/store/inputs.dvc",
)
_DVC_IGNORED = (
    "__pycache__",
    "/.venv",
    "/.lookout/*",
    "!/.lookout/code",
    "/mlruns",
    "/models",
    "/recorded-footage",
    "/verdicts",
    "/.lookout/code/**/__pycache__",  # the negation above includes these again, and an import would rerun `plan`
)
_DVC_CONFIG = "[core]\n    analytics = false\n    check_update = false\n"
_PREFECT_CONFIG = f"""home = "{layout.PREFECT_HOME}"

[server]
analytics_enabled = false

[cloud]
enable_orchestration_telemetry = false
"""


@contextmanager
def lock_workspace() -> Iterator[None]:
    """Create or update the workspace and lock it against other writers. Raises WorkspaceBusyError if it is locked."""
    if not layout.MARKER.exists():
        _check_reserved_paths()
    layout.STATE.mkdir(exist_ok=True)
    lock = FileLock(layout.STATE / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise WorkspaceBusyError(f"{Path.cwd()}: another lookout command is working here; wait for it to end") from None
    try:
        check_format()
        _update_dvc_yaml()
        _write_tool_configs()
        write_local_files()
        yield
    finally:
        lock.release()


def require_workspace() -> None:
    """Raise LookoutError unless the current directory is a workspace of a supported format."""
    check_format()
    if not layout.MARKER.exists():
        raise LookoutError(f"{Path.cwd()}: nothing has run here yet; start with `lookout run`")


def check_format() -> None:
    """Raise LookoutError if a newer release wrote the workspace."""
    version = read_json(layout.MARKER).get("format", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise LookoutError(
            f"{layout.MARKER}: the workspace has format {version}, not {FORMAT_VERSION}; upgrade fire-lookout"
        )


def get_workspace_id() -> str:
    """Return an identifier that distinguishes this workspace's runs on a shared server."""
    name = "".join(character if character.isalnum() else "-" for character in Path.cwd().name)
    return f"{name}-{compute_digest(socket.gethostname(), os.fsencode(Path.cwd()))[:8]}"


def read_dvc_template() -> str:
    """Return the dvc.yaml of this release. In a wheel it has a name that DVC does not discover."""
    packaged = _PACKAGE / "dvc.template.yaml"
    return (packaged if packaged.exists() else _PACKAGE.parent / layout.DVC_YAML).read_text(encoding="utf-8")


def has_lookout_dvc_yaml() -> bool:
    """Return whether dvc.yaml exists and runs this project's stages."""
    return layout.DVC_YAML.is_file() and str(_STAGE_SCRIPT) in layout.DVC_YAML.read_text("utf-8", "replace")


def write_local_files() -> None:
    """Write the files that the stages need and that git does not track."""
    layout.LOGS.mkdir(parents=True, exist_ok=True)
    # Otherwise they come from `dvc pull`. DVC would record empty directories as the new inputs.
    if layout.INPUTS.exists() or not layout.INPUTS_DVC.exists():
        for directory in (layout.SOURCES, layout.INPUT_SPLIT, layout.INPUT_PARENT):
            write_text(directory / layout.KEEP_NAME, "")
    write_text(layout.STATE / "env", build_activation_script())
    stage_command = shlex.join(build_module_command("pipelines.stages"))
    client_command = shlex.join([sys.executable, "-I", "-S", fork_server.__file__])
    write_text(
        _STAGE_SCRIPT,
        f". {layout.STATE}/env\n"
        f'[ -z "${fork_server.ADDRESS_VARIABLE}" ] || exec {client_command} "$@"\n'
        f'exec {stage_command} "$@"\n',
    )
    # The dvc.yaml stored with an earlier model version depends on `stages`.
    for package in (Path(fire_core.__file__).parent, _PACKAGE, _PACKAGE / "stages"):
        _link_package(package)
    write_text(_CODE_LINKS / layout.KEEP_NAME, "The output of the init stage.\n")  # DVC warns of an empty output


def _check_reserved_paths() -> None:
    """Raise LookoutError if another project uses our paths. DVC deletes a stage's outputs before it runs."""
    is_lookout_project = has_lookout_dvc_yaml()
    if is_lookout_project and (layout.DVC_LOCK.exists() or layout.INPUTS.is_dir()):
        return  # a clone of a workspace, or one whose .lookout was deleted
    reserved_paths = [layout.STORE, layout.CHAMPION, *layout.REGISTERED.glob("[0-9]*")]
    for path in reserved_paths if is_lookout_project else [layout.DVC_YAML, *reserved_paths]:
        if path.exists():
            raise LookoutError(f"{path}: a workspace needs this path for itself; use an empty directory")


def _update_dvc_yaml() -> None:
    """Replace dvc.yaml with this release's. If the user has edited it, add only what is new."""
    template = read_dvc_template()
    written_digest = read_json(layout.MARKER).get("graph")
    current_digest = compute_digest(layout.DVC_YAML.read_bytes()) if layout.DVC_YAML.exists() else None
    if current_digest in (None, written_digest, compute_digest(template)):
        write_text(layout.DVC_YAML, template)
    elif written_digest != compute_digest(template):
        upgrade_edited_graph(template)
    write_json(layout.MARKER, {"format": FORMAT_VERSION, "graph": compute_digest(template)})


def _write_tool_configs() -> None:
    for path, required_lines in ((Path(".gitignore"), _GIT_IGNORED), (Path(".dvcignore"), _DVC_IGNORED)):
        lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
        if missing_lines := [line for line in required_lines if line not in lines]:
            write_text(path, "\n".join([*lines, *missing_lines, ""]))
    for path, text in ((Path(".dvc/config"), _DVC_CONFIG), (Path("prefect.toml"), _PREFECT_CONFIG)):
        if not path.exists():
            write_text(path, text)


def _link_package(package: Path) -> None:
    target = package.resolve()
    if is_within(package, Path()):  # a relative link stays valid when the workspace moves
        target = target.relative_to(_CODE_LINKS.resolve(), walk_up=True)
    write_link(_CODE_LINKS / package.name, target)


def get_lock(name: str) -> FileLock:
    """Return the file lock `name`. It is re-entrant within a thread, and released when its process ends."""
    return FileLock((layout.STATE / f"{name}.lock").resolve(), is_singleton=True)


def get_champion_lock() -> FileLock:
    """Return the lock on the alias, models/ and the bentos. No training holds it, so a rollback need not wait."""
    return get_lock("champion")


@contextmanager
def try_lock(name: str, timeout: float = 0) -> Iterator[bool]:
    """Hold the lock `name` and yield True, or yield False if it is not free within `timeout` seconds."""
    lock = get_lock(name)
    try:
        lock.acquire(timeout=timeout)
    except Timeout:
        yield False
        return
    try:
        yield True
    finally:
        lock.release()


@contextmanager
def guard_database_creation(database: Path) -> Iterator[None]:
    """Serialize the start of a tool that may create the SQLite file `database`, and delete a half-created one first."""
    unfinished_marker = layout.STATE / f"{database.name}.unfinished"
    with get_lock(database.name):
        if unfinished_marker.exists():
            for suffix in ("", "-journal", "-wal", "-shm"):
                Path(f"{database}{suffix}").unlink(missing_ok=True)
        elif not database.exists():
            unfinished_marker.touch()
        yield
        unfinished_marker.unlink(missing_ok=True)
