"""Downloads pretrained weights from the Hugging Face hub. Cached files need no network."""

import logging
from pathlib import Path

from ct2.errors import CT2Error
from ct2.models.directory import WEIGHTS_FILE
from ct2.models.spec import HubFile
from ct2.storage import hash_file, parse_location

# In seconds. A timeout beyond 24 days, set to mean "none", overflows in the client's `select` call.
_MAX_TIMEOUT = 24 * 3600


def download_file(repository: str, name: str = WEIGHTS_FILE, revision: str | None = None) -> Path:
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repository, name, revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT)
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # the client also raises its HTTP library's exceptions
        raise CT2Error(
            f"cannot download {repository} ({type(error).__name__}). On a machine with a network, "
            f"run `hf download {repository} {name}`, and copy its cache (~/.cache/huggingface, "
            "or HF_HOME) here"
        ) from None


def pin_file(repository: str, name: str) -> HubFile:
    path = download_file(repository, name)
    sha256 = hash_file(parse_location(path))
    return HubFile(repository=repository, name=name, revision=path.parent.name, sha256=sha256)


def download_pinned_file(file: HubFile) -> Path:
    """Returns the hub's current file if its hash matches, or else the pinned revision."""
    for revision in (None, file.revision):
        path = download_file(file.repository, file.name, revision)
        if hash_file(parse_location(path)) == file.sha256:
            return path
    raise CT2Error(f"{path} is not the file that this model was trained with; delete it and retry")
