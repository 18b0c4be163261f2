"""Retrying the verifier of a model whose export could not download the encoder's weights."""

from pathlib import Path

from fire_core.errors import BackboneUnavailableError
from pipelines.config.params import Params
from pipelines.workspace import layout


def get_retry_marker(model: str) -> Path:
    """Return the file that exists while `model` lacks its verifier for that reason."""
    return layout.STATE / "verifier-retry" / model


def list_retry_stages(params: Params) -> list[str]:
    """Return the export stages that must run again because the weights have become available. DVC cannot tell."""
    stages = [f"export@{model}" for model in params.models if get_retry_marker(model).exists()]
    if not (stages and params.verifier):
        return []
    try:
        params.verifier.find_weights()
    except BackboneUnavailableError:
        return []
    return stages
