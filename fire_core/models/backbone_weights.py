"""Locating a timm backbone's pretrained weights. Imports neither torch nor timm unless it must download."""

import logging
from pathlib import Path

from fire_core.errors import BackboneUnavailableError, LookoutError

_FILE_NAME = "model.safetensors"


def find_backbone_weights(name: str, directory: Path | None) -> Path:
    """Return the weights file in `directory` or, without one, in the Hugging Face cache, downloading it only once."""
    if directory:
        file = directory / _FILE_NAME
        if not file.is_file():
            raise LookoutError(f"{file}: no such file; backbone_weights is `download`, `random` or a directory with it")
        return file
    return _find_cached_weights(f"timm/{name}") or _download_weights(name)


def _find_cached_weights(repository: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(repository, _FILE_NAME)
    return Path(cached) if isinstance(cached, str) else None


def _download_weights(name: str) -> Path:
    import timm
    from huggingface_hub import hf_hub_download

    config = timm.models.get_pretrained_cfg(name) if timm.is_model(name) else None
    if not (config and config.hf_hub_id):
        raise LookoutError(f"backbone {name}: timm lists no pretrained weights under this name")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it logs a warning for each retry
    try:
        return _find_cached_weights(config.hf_hub_id) or Path(hf_hub_download(config.hf_hub_id, _FILE_NAME))
    except Exception as error:  # the hub client's errors and its HTTP library's share no base class
        raise BackboneUnavailableError(
            f"the weights of {name} could not be downloaded from huggingface.co ({type(error).__name__}); "
            "set backbone_weights to a directory that holds them"
        ) from error
