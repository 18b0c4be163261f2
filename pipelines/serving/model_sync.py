"""A tower's local copy of the model that a service serves, or that a synced directory holds.

The watcher loads only the copy. It is replaced once a whole, verified bundle has arrived, and it outlasts the source.
"""

import shutil
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
from filelock import FileLock

from fire_core.errors import LookoutError
from fire_core.fingerprint import compute_digest
from fire_core.inference.bundle import Bundle
from fire_core.inference.file_names import SIGNATURES_FILE
from fire_core.logs import log_message
from fire_core.storage import open_atomic
from fire_core.watching.model import WatchModel
from fire_core.watching.settings import get_public_name, is_url
from pipelines.serving.middleware import TOKEN_VARIABLE, read_token
from pipelines.workspace import layout
from pipelines.workspace.errors import describe_error
from pipelines.workspace.files import read_json, write_json, write_link

SYNCED_MODELS = layout.STATE / "synced-models"
POLL_SECONDS = 10.0
MAX_BUNDLE_BYTES = 2 * 10**9

_START_TIMEOUT_SECONDS = 10  # with a copy at hand, a slow link must not delay the cameras
_HTTP_TIMEOUT = httpx.Timeout(60, connect=10)


class ModelCopy:
    """The local copy of `source`: the URL of a service, or a bundle directory."""

    def __init__(self, source: str) -> None:
        self._source = source.rstrip("/") if is_url(source) else str(Path(source).absolute())
        self._name = get_public_name(source, "--model") if is_url(source) else source
        self._token = read_token() if is_url(source) else None
        self._root = SYNCED_MODELS.absolute() / compute_digest(self._source)
        self._rejected_etag: str | None = None  # so that an unusable bundle is not downloaded at every poll
        self._error: str | None = None
        self._has_os_error = False
        self.link = self._root / "current"

    def update_copy(self) -> None:
        """Take the source's bundle if it is new. On an error the previous copy stays, and the error is logged once."""
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            with FileLock(self._root / "lock"):
                if is_url(self._source):
                    self._download_bundle()
                else:
                    self._install_bundle(Bundle.open(Path(self._source)))
        except Exception as error:  # no error in the source may stop the watcher, or its later updates
            reason = describe_error(error).replace(f"{self._root}/download/bundle", "its bundle")
            if reason != self._error and self.link.exists():
                log_message(f"Keeping the last model from {self._name}: {reason}")
            self._error, self._has_os_error = reason, isinstance(error, OSError)
        else:
            self._error = None

    def get_path(self) -> str:
        """Return the link to the copy. Without one, return a source directory, or raise LookoutError."""
        if self.link.exists():
            return str(self.link)
        if self._has_os_error and not is_url(self._source):  # a full or read-only disk must not stop the cameras
            log_message(f"Using {self._name} in place, as it cannot be copied: {self._error}")
            return self._source
        raise LookoutError(f"--model {self._name}: {self._error}")

    def _download_bundle(self) -> None:
        state_file, directory = self._root / "state.json", self._root / "download"
        headers = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        if etag := self._rejected_etag or (self.link.exists() and read_json(state_file).get("etag")):
            headers["If-None-Match"] = etag
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        try:
            with httpx.stream("GET", f"{self._source}/model/bundle", headers=headers, timeout=_HTTP_TIMEOUT) as reply:
                if reply.status_code == httpx.codes.NOT_MODIFIED:
                    return
                _save_response(reply, directory / "bundle.zip")
            try:
                self._install_bundle(_extract_bundle(directory / "bundle.zip", directory / "bundle"))
            except LookoutError:
                self._rejected_etag = reply.headers.get("etag")
                raise
            self._rejected_etag = None
            write_json(state_file, {"etag": reply.headers.get("etag")})
        except (httpx.HTTPError, httpx.InvalidURL) as error:  # their messages may quote a password
            raise LookoutError(f"the connection failed ({type(error).__name__})") from None
        finally:
            shutil.rmtree(directory, ignore_errors=True)

    def _install_bundle(self, bundle: Bundle) -> None:
        """Copy, verify and load `bundle`, and only then point the link at it."""
        versions, previous = self._root / "versions", self.link.resolve()
        directory = versions / compute_digest(bundle.info.model_dump_json())
        if directory.name == previous.name and self.link.exists():
            return
        try:
            _copy_verified_files(bundle, directory)
            WatchModel.load(Bundle.open(directory))
            write_link(self.link, directory.relative_to(self._root))
        finally:
            for version in versions.glob("*"):  # the previous one stays, since a process may be loading it
                if version.name not in (previous.name, self.link.resolve().name):
                    shutil.rmtree(version)


def fetch_model(model: str) -> str:
    """Return `model`, or the path of an up-to-date local copy if it is the URL of a service."""
    if not is_url(model):
        return model
    copy = ModelCopy(model)
    copy.update_copy()
    return copy.get_path()


@contextmanager
def follow_model(model: str, is_live: bool) -> Iterator[str]:
    """Yield the model to load. If `is_live`, a URL or a directory becomes a link that follows it until the exit."""
    is_directory = not model.isdecimal() and model != "champion" and Path(model).is_dir()
    if not (is_live and (is_url(model) or is_directory)):
        yield fetch_model(model)
        return
    copy, first_update, stop = ModelCopy(model), threading.Event(), threading.Event()

    def poll_source() -> None:
        while not stop.wait(POLL_SECONDS if first_update.is_set() else 0):
            copy.update_copy()
            first_update.set()

    try:
        threading.Thread(target=poll_source, daemon=True).start()
        first_update.wait(_START_TIMEOUT_SECONDS if copy.link.exists() else None)
        yield copy.get_path()
    finally:
        stop.set()


def _save_response(response: httpx.Response, file: Path) -> None:
    if response.status_code != httpx.codes.OK:
        hint = f"; set {TOKEN_VARIABLE} to the service's token" if response.status_code in (401, 403) else ""
        raise LookoutError(f"GET /model/bundle responded with {response.status_code} {response.reason_phrase}{hint}")
    with file.open("wb") as output:
        for chunk in response.iter_bytes():
            output.write(chunk)
            _check_size(output.tell())


def _extract_bundle(file: Path, directory: Path) -> Bundle:
    try:
        with zipfile.ZipFile(file) as archive:
            _check_size(sum(member.file_size for member in archive.infolist()))
            archive.extractall(directory)  # it strips `..` and absolute paths, and creates no links
    except zipfile.BadZipFile, zlib.error:
        raise LookoutError("GET /model/bundle did not return a readable zip archive") from None
    return Bundle.open(directory)


def _check_size(byte_count: int) -> None:
    if byte_count > MAX_BUNDLE_BYTES:
        raise LookoutError(f"the bundle is larger than the limit of {MAX_BUNDLE_BYTES // 10**9} GB")


def _copy_verified_files(bundle: Bundle, directory: Path) -> None:
    """Copy the files that inference needs, or raise LookoutError if one differs from its digest in bundle.json."""
    digests = {path: digest for part in bundle.info.components.values() for path, digest in part.files.items()}
    for path in sorted(digests.keys() - {SIGNATURES_FILE}):
        if Path(path).is_absolute() or ".." in Path(path).parts:
            raise LookoutError(f"bundle.json lists {path}, which is outside the bundle")
        source = bundle.directory / path
        if not source.is_file() or compute_digest(content := source.read_bytes()) != digests[path]:
            raise LookoutError(f"{path} is missing or does not match bundle.json; it may still be arriving")
        with open_atomic(directory / path) as file:
            file.write(content)
    Bundle(directory, bundle.info).write_info()
