"""Parsing cameras.yaml, and resolving a command's sources to cameras. No error message quotes a URL."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import SecretStr, ValidationError

from fire_core.documents import read_yaml
from fire_core.errors import LookoutError
from fire_core.events.notifications import create_service
from fire_core.events.settings import NotifySettings, StoreSettings
from fire_core.logs import escape_text
from fire_core.settings import Settings
from fire_core.vision.images import IMAGE_SUFFIXES
from fire_core.watching.recordings import find_recordings
from fire_core.watching.settings import AlertSettings, Camera, get_public_name, is_url
from fire_core.webhook import check_webhook_url
from pipelines.workspace import layout

CAMERAS_FILE = Path("cameras.yaml")  # separate from params.yaml, which is logged and committed


@dataclass(frozen=True)
class CameraFile:
    path: Path
    shared: dict[str, Any]  # the top-level settings, which are the defaults of every camera
    cameras: dict[str, dict[str, Any]]
    webhook: str | None
    store: StoreSettings
    notifications: NotifySettings

    @classmethod
    def load(cls, user_path: Path | None = None) -> CameraFile:
        """Read and validate `user_path`, or else cameras.yaml, which may be absent."""
        path = user_path or CAMERAS_FILE
        tree = _require_mapping(read_yaml(path) if user_path or path.exists() else None, f"{path}")
        webhook, listed = tree.pop("webhook", None), _require_mapping(tree.pop("cameras", None), f"{path}: cameras")
        store = _validate_settings(
            StoreSettings, _require_mapping(tree.pop("events", None), f"{path}: events"), f"{path}: events."
        )
        notify_tree = {key: tree.pop(key) for key in NotifySettings.model_fields if key in tree}
        notifications = _validate_settings(NotifySettings, notify_tree, f"{path}: ")
        _validate_settings(AlertSettings, tree, f"{path}: ")
        cameras = {}
        for name, entry in listed.items():
            if is_url(name):
                raise LookoutError(f"{path}: cameras: give each a name, and put its URL under `source`")
            location = f"{path}: cameras.{name}"
            cameras[name] = {"source": entry} if isinstance(entry, str) else _require_mapping(entry, location)
            _validate_settings(Camera, tree | cameras[name] | {"name": name}, f"{location}.")
        return cls(path, tree, cameras, None if webhook is None else str(webhook), store, notifications)

    def select_cameras(self, sources: Sequence[str], flags: Mapping[str, Any]) -> list[Camera]:
        """Return the cameras for `sources` (names, addresses or paths), or every listed camera if there are none.

        A directory is followed if it is given by its camera name, or together with a live camera.
        """
        resolved = self._resolve_sources(sources)
        if not resolved:
            raise LookoutError(f"nothing to watch: name a camera, a video or a directory, or list them in {self.path}")
        has_live_camera = any(
            is_url(source) or (argument in self.cameras and Path(source).is_dir())
            for argument, source in resolved.items()
        )
        selected: dict[str, Camera] = {}
        for position, (argument, source) in enumerate(resolved.items(), 1):
            listed_name = argument if argument in self.cameras else None
            label = f"{self.path}: cameras.{listed_name}.source" if listed_name else f"source {position}"
            is_followed = has_live_camera and bool(source) and not is_url(source) and Path(source).is_dir()
            parts = (
                {source: get_recording_name(Path(source), Path(source))}
                if is_followed
                else _expand_source(source, label)
            )
            for part, name in parts.items():
                camera = self.build_camera(part, escape_text(name), flags, listed_name)
                name = escape_text(camera.name if len(parts) == 1 or not listed_name else f"{listed_name}/{name}")
                numbered = (f"{name}-{number}" for number in itertools.count(2))
                name = next(choice for choice in itertools.chain([name], numbered) if choice not in selected)
                selected[name] = camera.model_copy(update={"name": name, "follow_directory": is_followed})
        return list(selected.values())

    def get_input_paths(self, sources: Sequence[str]) -> list[Path]:
        """Return the files and directories that `select_cameras` reads for `sources`."""
        return [Path(source) for source in self._resolve_sources(sources).values() if not is_url(source)]

    def build_camera(self, source: str, name: str, flags: Mapping[str, Any], listed_name: str | None = None) -> Camera:
        """Merge the shared settings, the source's entry and `flags`. Zones are concatenated; other keys override."""
        listed_name = listed_name or next((key for key in self.cameras if self._has_source(key, source)), None)
        layers = self.shared, self.cameras[listed_name] if listed_name else {}, flags
        zones = [zone for layer in layers for zone in layer.get("ignore", ())]
        settings = {key: value for layer in layers for key, value in layer.items()}
        camera = _validate_settings(
            Camera, settings | {"ignore": zones, "name": listed_name or name, "source": source}, "--"
        )
        views = {
            key: view.model_copy(update={"image": self.path.parent / view.image.expanduser()})
            for key, view in camera.views.items()
        }
        return camera.model_copy(update={"views": views})

    def get_webhook_url(self) -> str | None:
        """Return the webhook's URL with its environment variables expanded."""
        return self.webhook and _expand_variables(self.webhook, f"{self.path}: webhook")

    def get_store_location(self) -> str | Path:
        """Return the URL of the event store, or the path of the default one."""
        if self.store.url is None:
            return layout.EVENT_DATABASE
        return _expand_variables(self.store.url.get_secret_value(), f"{self.path}: events.url")

    def resolve_notifications(self) -> NotifySettings:
        """Return the notification settings, with the environment variables in their URLs expanded and each checked."""
        urls, heartbeat = [], self.notifications.heartbeat
        for number, url in enumerate(self.notifications.notify, 1):
            label = f"{self.path}: notify, URL {number}"
            urls.append(SecretStr(_expand_variables(url.get_secret_value(), label).strip()))
            create_service(urls[-1].get_secret_value(), label)
        if heartbeat:
            heartbeat = SecretStr(_expand_variables(heartbeat.get_secret_value(), f"{self.path}: heartbeat"))
            check_webhook_url(heartbeat.get_secret_value(), f"{self.path}: heartbeat")
        return self.notifications.model_copy(update={"notify": tuple(urls), "heartbeat": heartbeat})

    def _resolve_sources(self, sources: Sequence[str]) -> dict[str, str]:
        """Map each distinct argument to its address or path."""
        return {name: self._get_source(name) if name in self.cameras else name for name in sources or self.cameras}

    def _get_source(self, name: str) -> str:
        source = _expand_variables(self.cameras[name]["source"], f"{self.path}: cameras.{name}.source").strip()
        return source if is_url(source) else str(self.path.parent / Path(source).expanduser())

    def _has_source(self, name: str, source: str) -> bool:
        try:
            listed = self._get_source(name)
        except LookoutError:  # another camera's variable need not be set
            return False
        return listed == source if is_url(source) else Path(listed).resolve() == Path(source).resolve()


def get_recording_name(recording: Path, root: Path) -> str:
    """Return the path of `recording` relative to `root`, or the name of `root` if they are equal."""
    return Path(os.path.normpath(root.absolute())).name if recording == root else str(recording.relative_to(root))


def _expand_source(source: str, label: str) -> dict[str, str]:
    """Map the address, or each recording at the path, to its camera name. Errors call the source `label`."""
    if is_url(source):
        return {source: get_public_name(source, label)}
    path = Path(source)
    if not source or not path.exists():
        display_name = label if not source or re.search(r"[@=:]", source) else source  # it may be a mistyped address
        raise LookoutError(
            f"{display_name}: no such file, directory or camera; an address begins with rtsp:// or http://"
        )
    if path.is_file() and path.suffix.lower() in IMAGE_SUFFIXES:
        raise LookoutError(f"{path}: one image cannot confirm an alert; give its directory, or use `lookout detect`")
    recordings = find_recordings(path) if path.is_dir() else [path]
    if not recordings:
        raise LookoutError(f"{path}: contains no images or videos")
    return {str(recording): get_recording_name(recording, path) for recording in recordings}


def _require_mapping(value: Any, location: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise LookoutError(f"{location}: expected lines of `key: value`")
    return {str(key): item for key, item in (value or {}).items()}


def _validate_settings(model_class: type[Settings], settings: Mapping[str, Any], prefix: str) -> Any:
    try:
        return model_class.model_validate(settings)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(re.sub(r"\W.*", "...", str(part)) for part in first["loc"])  # `source:rtsp://...` is one key
        key = key.partition(".")[0] if prefix == "--" else key
        problem = "no such setting" if first["type"] == "extra_forbidden" else first["msg"]
        raise LookoutError(f"{(prefix + key).rstrip('.: ')}: {problem.removeprefix('Value error, ')}") from None


def _expand_variables(text: str, location: str) -> str:
    def get_variable(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise LookoutError(f"{location}: the variable {match[1]} is not set")
        return os.environ[match[1]]

    return re.sub(r"\$\{(\w+)\}", get_variable, text)
