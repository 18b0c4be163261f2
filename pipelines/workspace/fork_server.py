"""Running the stages of one run in forks of one process, so that each library is imported once.

DVC still starts `.lookout/stage`. If ADDRESS_VARIABLE is set, that script runs this file as the client, which forwards
its arguments to the server and exits with the stage's status. The client runs with `python -I -S`, so this module must
import only the standard library at the top level.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import struct
import sys
from contextlib import suppress

ADDRESS_VARIABLE = "LOOKOUT_FORK_SERVER"  # a socket's name in Linux's abstract namespace

_CREDENTIALS = struct.Struct("iII")  # struct ucred: PID, UID and GID


def serve_stages(listener_descriptor: int) -> None:
    """Run each requested stage in a fork, which inherits this process's stdout and stderr."""
    from pipelines.workspace.errors import record_failure

    gc.disable()  # imports create little garbage, and a collection in a fork would copy every shared page
    listener = socket.socket(fileno=listener_descriptor)
    try:
        while True:
            with listener.accept()[0] as connection, connection.makefile("rb") as reader:
                credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                if _CREDENTIALS.unpack(credentials)[1] == os.geteuid():  # an abstract socket has no permissions
                    status = _fork_stage(*json.loads(reader.readline()))
                    connection.sendall(bytes([status if status >= 0 else 128 - status]))
    except KeyboardInterrupt as error:
        record_failure(error)
        os._exit(1)  # in a normal exit, nanobind would report the frozen objects as leaks


def _fork_stage(arguments: list[str], environment: dict[str, str]) -> int:
    """Return the stage's exit status, which is negative after a signal."""
    import multiprocessing

    def run_stage() -> None:
        os.environ.update(environment)
        del os.environ[ADDRESS_VARIABLE]
        sys.argv[1:] = arguments
        gc.enable()
        runpy.run_module("pipelines.stages", run_name="__main__", alter_sys=True)

    with suppress(Exception):  # the fork repeats the import, and reports its error
        _import_stage(arguments[0])
    gc.freeze()
    process = multiprocessing.get_context("fork").Process(target=run_stage, name=" ".join(arguments))
    process.start()
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the fork too
    process.join()
    signal.signal(signal.SIGINT, previous_handler)
    return process.exitcode or 0


def _import_stage(stage: str) -> None:
    """Import the stage's module, and torch if the stage will import it."""
    from pipelines.workspace import layout

    importlib.import_module(f"pipelines.stages.{stage}")
    if stage == "train" or (stage == "train_change" and layout.get_clip_manifest_path("train").stat().st_size):
        importlib.import_module("fire_core.training.trainer")


def _request_stage(arguments: list[str]) -> int:
    """Have the server run a stage. Return its exit status, or 1 if the server died."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the stage reports Ctrl-C
    with socket.socket(socket.AF_UNIX) as connection, suppress(ConnectionError):
        connection.connect(f"\0{os.environ[ADDRESS_VARIABLE]}")
        connection.sendall(json.dumps([arguments, dict(os.environ)]).encode() + b"\n")
        if response := connection.recv(1):
            return response[0]
    return 1


if __name__ == "__main__":
    sys.exit(_request_stage(sys.argv[1:]))
