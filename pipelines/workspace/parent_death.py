"""Terminating a process when its parent dies. As a script, `parent_death.py PARENT_PID COMMAND...` runs COMMAND so.

The script replaces `preexec_fn`, which can deadlock between fork and exec in a process that has threads. It runs with
`python -I -S`, so this module must import only the standard library.
"""

import ctypes
import os
import signal
import sys
from collections.abc import Sequence

_PR_SET_PDEATHSIG = 1


def set_parent_death_signal(signal_number: signal.Signals) -> None:
    """Have Linux send `signal_number` to this process when the thread that started it ends, even by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal_number)


def bind_to_parent(command: Sequence[str]) -> list[str]:
    """Return a command line that runs `command`, under the same PID, and sends it SIGTERM when this process dies."""
    return [sys.executable, "-I", "-S", __file__, str(os.getpid()), *command]


def _exec_command(parent_pid: str, *command: str) -> None:
    set_parent_death_signal(signal.SIGTERM)  # it is preserved across exec
    if os.getppid() != int(parent_pid):
        sys.exit(f"parent process {parent_pid} ended before {command[0]} started")
    for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would preserve that
        signal.signal(signal_number, signal.SIG_DFL)
    os.execvp(command[0], command)


if __name__ == "__main__":
    _exec_command(*sys.argv[1:])
