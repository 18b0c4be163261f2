"""A machine-wide lock, so that benchmark processes can start and compile at once but are timed one at a time."""

import fcntl
from pathlib import Path


class TimingLock:
    """Shared from construction, and exclusive from `acquire_exclusive` until the process exits."""

    def __init__(self) -> None:
        self._file = Path(__file__).open("rb")  # noqa: SIM115
        fcntl.flock(self._file, fcntl.LOCK_SH)

    def acquire_exclusive(self) -> None:
        """Block until no other process is starting, compiling or being timed."""
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def release(self) -> None:
        """Release the lock, also for forked data loader workers, which share its file description."""
        fcntl.flock(self._file, fcntl.LOCK_UN)
