"""The settings in cameras.yaml of the event store and of notifications."""

from typing import Annotated

from pydantic import BeforeValidator, Field, SecretStr

from fire_core.settings import Settings


class StoreSettings(Settings):
    url: SecretStr | None = None  # default: a SQLite file in the current directory
    keep_days: float = Field(90, gt=0)
    max_gb: float = Field(5, gt=0)  # of frames


class NotifySettings(Settings):
    notify: Annotated[
        tuple[SecretStr, ...], BeforeValidator(lambda urls: [urls] if isinstance(urls, str) else urls or ())
    ] = ()
    console_url: str = Field("http://127.0.0.1:3001", pattern=r"^https?://[^\s/]\S*$")
    remind_after: float = Field(600, gt=0)  # seconds without an acknowledgement
    reminders: int = Field(3, ge=0)  # for one event, at most
    heartbeat: SecretStr | None = None
    heartbeat_interval: float = Field(60, ge=0.1, le=86400)
