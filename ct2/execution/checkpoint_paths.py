"""Locates a training's checkpoints in the workdir, without importing torch."""

from typing import Any

from ct2.execution.fingerprints import compute_fingerprint
from ct2.execution.records import WorkdirInfo, read_workdir_info
from ct2.networks.config import Decoding
from ct2.storage import Location

INITIAL_MODEL_NAME = "start"  # a subdirectory of the checkpoint directory
_DECODING_KEYS = {f"model.{name}" for name in Decoding.model_fields}


def get_checkpoint_directory(
    workdir: Location,
    algorithm_version: int,
    settings: dict[str, Any],
    upstream: dict[str, str],
    base_digest: str | None,
) -> Location:
    """Decoding does not affect training, so trainings that differ only in it share a directory."""
    info = read_workdir_info(workdir) or WorkdirInfo()
    settings = {key: value for key, value in settings.items() if key not in _DECODING_KEYS}
    versions = info.format_version, algorithm_version
    return workdir / "checkpoints" / compute_fingerprint(*versions, settings, upstream, base_digest)
