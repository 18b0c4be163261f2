"""A view's history for the change model: discarded when the view moves, and stored across restarts."""

import os
import time
import uuid
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from fire_core.fingerprint import compute_digest
from fire_core.inference.change import ChangeHistory
from fire_core.logs import log_message
from fire_core.storage import open_atomic
from fire_core.vision.history import MAX_AGE
from fire_core.vision.views import MIN_SIMILARITY, ViewSignature

_MAX_SHAKE = 3  # thumbnail pixels, about 2% of the frame; the change model aligns smaller shifts
_REFERENCE_SECONDS = 300  # long enough for a slow pan to accumulate, and short enough to follow the light
_SAVE_INTERVAL_SECONDS = 300


class ViewHistory:
    """The frames of one view since it last moved."""

    def __init__(self, reference: ViewSignature, frames: ChangeHistory | None = None, file_name: str = "") -> None:
        self.reference, self.frames = reference, frames or ChangeHistory()
        self.file_name = file_name or f"{uuid.uuid4().hex}.npz"
        self.saved_time = self._reference_time = -np.inf

    def matches_reference(self, signature: ViewSignature) -> bool:
        """Return whether `signature` shows the same scene as the reference frame, at the same position."""
        if not (signature.is_textured and self.reference.is_textured):
            return True  # fog and darkness are no evidence of motion
        match = signature.compare_with(self.reference)
        return match.similarity >= MIN_SIMILARITY and bool(np.abs(match.shift_yx).max() <= _MAX_SHAKE)

    def check_stationary(self, frame_time: float, signature: ViewSignature) -> bool:
        """Return whether the view has held still, and discard its frames if it has not."""
        is_stationary = self.matches_reference(signature)
        if not is_stationary:
            self.frames = ChangeHistory()
        if not is_stationary or abs(frame_time - self._reference_time) >= _REFERENCE_SECONDS:
            self.reference, self._reference_time = signature, frame_time
        return is_stationary


class HistoryStore:
    """One file for each view of `camera`, in a subdirectory of `root`. A file is deleted once it is too old to use."""

    def __init__(self, root: Path, camera: str) -> None:
        self._camera, self._directory = camera, root / compute_digest(os.fsencode(camera))
        self._has_logged_error = False
        self._delete_expired_files()
        self._unassigned: list[ViewHistory] = []
        for file in self._directory.glob("*.npz"):
            with suppress(OSError, BadZipFile, EOFError, KeyError, ValueError), np.load(file) as arrays:
                reference = ViewSignature(arrays["spectrum"], bool(arrays["is_textured"]))
                frames = ChangeHistory.from_bytes(arrays["frames"].tobytes())
                self._unassigned.append(ViewHistory(reference, frames, file.name))

    def pop_history(self, signature: ViewSignature) -> ViewHistory | None:
        """Return the history that an earlier process stored for the view of `signature`, if there is one."""
        matches = [
            history
            for history in self._unassigned
            if history.reference.is_textured == signature.is_textured and history.matches_reference(signature)
        ]
        if len(matches) != 1:  # several views without texture cannot be told apart
            return None
        self._unassigned.remove(matches[0])
        return matches[0]

    def save_if_due(self, history: ViewHistory, frame_time: float) -> None:
        """Save `history` at most once in _SAVE_INTERVAL_SECONDS."""
        if abs(frame_time - history.saved_time) >= _SAVE_INTERVAL_SECONDS:
            history.saved_time = frame_time
            self.save_history(history)

    def save_history(self, history: ViewHistory) -> None:
        """Write `history`, unless it has under two frames, as with a moving camera. Errors are logged once."""
        if len(history.frames.entries) < 2:
            return
        reference, frames = history.reference, np.frombuffer(history.frames.to_bytes(), np.uint8)
        try:
            with open_atomic(self._directory / history.file_name) as file:
                np.savez(file, spectrum=reference.spectrum, is_textured=reference.is_textured, frames=frames)
        except OSError as error:
            if not self._has_logged_error:
                log_message(f"{self._camera}: cannot save the frame history in {self._directory}: {error.strerror}")
            self._has_logged_error = True
        self._delete_expired_files()

    def _delete_expired_files(self) -> None:
        for file in self._directory.glob("*"):
            with suppress(OSError):
                if time.time() - file.stat().st_mtime > MAX_AGE:
                    file.unlink()
