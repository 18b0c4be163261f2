"""The connection to the event store's database, SQLite or PostgreSQL, and its transactions."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import URL, Engine, create_engine, event, func, insert, inspect, make_url, select
from sqlalchemy.exc import ArgumentError, SQLAlchemyError
from sqlalchemy.orm import Session

from fire_core.errors import LookoutError
from fire_core.events.schema import FORMAT_VERSION, Record, StoreFormat

_TIMEOUT_SECONDS = 10
_SCHEMA_LOCK_KEY = 0x6C6F6F6B  # of PostgreSQL's advisory lock; any constant that all hosts share


class StoreError(LookoutError):
    """The database cannot be reached, read or written."""


class NotFoundError(LookoutError):
    """The store has no such event, frame, image or mute."""


class Database:
    """Connects and creates the tables at the first transaction, and reconnects after a failure. Thread-safe."""

    def __init__(self, location: str | Path) -> None:
        """`location` is the path of a SQLite file, or a postgresql:// or sqlite:// URL."""
        url = _parse_location(location)
        self._file = Path(url.database or "") if url.get_backend_name() == "sqlite" else None
        self.name = str(self._file or f"{url.host or 'localhost'}/{url.database or ''}")  # without the password
        self._engine = _create_sqlite_engine(url) if self._file else _create_postgresql_engine(url)
        self._has_schema = False

    @property
    def exists(self) -> bool:
        """False for a SQLite file that no transaction has created yet."""
        return self._file is None or self._file.exists()

    @contextmanager
    def begin_transaction(self, write: bool = False) -> Iterator[Session]:
        """Yield a session, and commit it. Its records stay readable afterwards. Raise StoreError on any failure."""
        try:
            if not self._has_schema:
                self._create_schema()
            engine = self._engine.execution_options(write=write)
            with Session(engine, expire_on_commit=False) as session, session.begin():
                yield session
        except (SQLAlchemyError, sqlite3.Error, OSError) as error:
            reason = str(getattr(error, "orig", error)).strip().partition("\n")[0]
            raise StoreError(f"event store {self.name}: {reason}") from error

    def get_time(self, session: Session) -> float:
        """Return the time on the database's clock, which all hosts share."""
        return time.time() if self._file else float(session.scalars(select(func.extract("epoch", func.now()))).one())

    def close(self) -> None:
        self._engine.dispose()

    def _create_schema(self) -> None:
        if self._file:
            self._file.parent.mkdir(parents=True, exist_ok=True)
        with self._engine.connect() as connection:
            has_tables = inspect(connection).has_table(StoreFormat.__tablename__)
        with self._engine.execution_options(write=not has_tables).begin() as connection:
            if not (has_tables or self._file):  # several hosts may start at once
                connection.execute(select(func.pg_advisory_xact_lock(_SCHEMA_LOCK_KEY)))
            if not inspect(connection).has_table(StoreFormat.__tablename__):
                Record.metadata.create_all(connection, checkfirst=False)
                connection.execute(insert(StoreFormat).values(version=FORMAT_VERSION))
            version = connection.scalar(select(StoreFormat.version))
        if version != FORMAT_VERSION:
            raise StoreError(
                f"event store {self.name}: its format is {version}, and this release reads {FORMAT_VERSION}; upgrade"
            )
        self._has_schema = True


def _parse_location(location: str | Path) -> URL:
    if isinstance(location, Path):
        return URL.create("sqlite", database=str(location))
    try:
        url = make_url(location)
    except (ArgumentError, ValueError):
        url = URL.create("invalid")
    if url.drivername in ("postgres", "postgresql"):
        url = url.set(drivername="postgresql+psycopg2")
    is_valid = url.get_backend_name() == "postgresql" or (url.drivername == "sqlite" and url.database)
    # After a second @, the parsed host and database, which messages quote, would be part of a password.
    has_stray_at = url.password is not None and "@" in location.partition("://")[2].partition(":")[2].partition("@")[2]
    if not is_valid or has_stray_at:
        raise LookoutError(
            "events.url: expected postgresql://USER:PASSWORD@HOST/DATABASE or sqlite:///PATH;"
            " in a password, write @ as %40"
        )
    return url


def _create_sqlite_engine(url: URL) -> Engine:
    engine = create_engine(url, connect_args={"timeout": _TIMEOUT_SECONDS, "isolation_level": None})

    @event.listens_for(engine, "connect")
    def configure_connection(connection: sqlite3.Connection, _: object) -> None:
        if not connection.execute("PRAGMA page_count").fetchone()[0]:  # setting it takes the write lock
            connection.execute("PRAGMA auto_vacuum=FULL")  # so that retention shrinks the file
        for pragma in ("journal_mode=WAL", "journal_size_limit=33554432", "foreign_keys=ON"):
            connection.execute(f"PRAGMA {pragma}")

    # A transaction that reads before it writes fails at once if another has written, unless it locks at its start.
    event.listen(
        engine,
        "begin",
        lambda connection: connection.exec_driver_sql(
            "BEGIN IMMEDIATE" if connection.get_execution_options().get("write") else "BEGIN"
        ),
    )
    return engine


def _create_postgresql_engine(url: URL) -> Engine:
    timeouts = {"connect_timeout": _TIMEOUT_SECONDS, "keepalives_idle": 10, "tcp_user_timeout": 30_000}
    try:
        return create_engine(url, pool_pre_ping=True, connect_args=timeouts)
    except (ImportError, ArgumentError):
        raise LookoutError("events.url: PostgreSQL needs its driver: pip install psycopg2-binary") from None
