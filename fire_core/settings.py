"""The base class of all settings."""

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """Rejects unknown keys, so that a misspelt key cannot silently leave the default in effect."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
