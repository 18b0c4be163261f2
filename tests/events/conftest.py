import uuid

import pytest
from sqlalchemy import create_engine

from fire_core.events.store import EventStore
from tests.events.postgresql import PostgresqlServer


@pytest.fixture(autouse=True)
def skip_fsync(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


@pytest.fixture(scope="session")
def postgresql_server():
    with PostgresqlServer.create() as server:
        yield server


@pytest.fixture
def postgresql_url(postgresql_server):
    """Return the URL of an empty schema, which is much faster to create than a database."""
    schema, engine = f"test_{uuid.uuid4().hex}", create_engine(postgresql_server.url.replace(":", "+psycopg2:", 1))
    with engine.begin() as connection:
        connection.exec_driver_sql(f"CREATE SCHEMA {schema}")
    engine.dispose()
    return f"{postgresql_server.url}?options=-csearch_path%3D{schema}"


@pytest.fixture(params=["sqlite", "postgresql"])
def store_location(request, tmp_path):
    return tmp_path / "events.db" if request.param == "sqlite" else request.getfixturevalue("postgresql_url")


@pytest.fixture
def store(store_location):
    store = EventStore(store_location)
    yield store
    store.close()
