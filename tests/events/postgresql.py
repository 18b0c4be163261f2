"""A temporary PostgreSQL server on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest


class PostgresqlServer:
    def __init__(self, initdb, directory):
        self._initdb, self._directory = Path(initdb).resolve(), directory
        self._user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
        if self._user:
            shutil.chown(directory, self._user)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.url = f"postgresql://lookout:hunter2@127.0.0.1:{self._port}/postgres"
        self._run_program("initdb", "--username", "lookout", "--auth", "trust", "-E", "UTF8", "--no-sync")

    @classmethod
    @contextmanager
    def create(cls):
        """Yield a running server, or skip the test if PostgreSQL is not installed."""
        pytest.importorskip("psycopg2")
        initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
        if initdb is None:
            pytest.skip("PostgreSQL is not installed")
        with tempfile.TemporaryDirectory() as directory:  # pytest's own directories are closed to other users
            server = cls(initdb, directory)
            server.start()
            try:
                yield server
            finally:
                server.stop()

    def start(self):
        self._run_program("pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {self._port} -k {self._directory} -F")

    def stop(self):
        self._run_program("pg_ctl", "stop", "-m", "fast")

    def _run_program(self, name, *arguments):
        command = [self._initdb.with_name(name), *arguments, "-D", "data"]
        subprocess.run(command, user=self._user, cwd=self._directory, check=True, stdout=subprocess.DEVNULL)
