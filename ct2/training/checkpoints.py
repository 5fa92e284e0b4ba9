"""Checkpoints: safetensors files that hold a trainer's state and a checksum."""

import hashlib

import safetensors
import torch
from torch import Tensor

from ct2.errors import CT2Error, check_format_version
from ct2.models.directory import ModelDirectory
from ct2.models.spec import ModelSpec
from ct2.models.tensor_files import deserialize_tensors, serialize_tensors, to_stored_name
from ct2.storage import Location
from ct2.training.checkpoint_files import list_checkpoint_steps

FORMAT_VERSION = 1
_KEPT_COUNT = 3


def save_checkpoint(directory: Location, state: dict[str, Tensor]) -> None:
    step = int(state["step"])
    state = {name: tensor.detach().cpu().contiguous() for name, tensor in state.items()}
    state["format_version"] = torch.tensor(FORMAT_VERSION)
    state["checksum"] = _compute_checksum(state)
    _get_path(directory, step).write(serialize_tensors(state))
    steps = sorted(saved for saved in list_checkpoint_steps(directory) if saved <= step)
    for old_step in steps[:-_KEPT_COUNT]:
        _get_path(directory, old_step).delete()


def load_latest_checkpoint(directory: Location) -> dict[str, Tensor] | None:
    """Skips corrupt checkpoints."""
    for step in sorted(list_checkpoint_steps(directory), reverse=True):
        try:
            state = deserialize_tensors(_get_path(directory, step).read())
        except safetensors.SafetensorError:
            continue
        if torch.equal(state.pop("checksum", torch.empty(0)), _compute_checksum(state)):
            check_format_version(int(state.pop("format_version")), FORMAT_VERSION, directory)
            return state
    return None


def export_checkpoint(
    directory: Location, initial_model: ModelDirectory, spec: ModelSpec, destination: Location
) -> ModelDirectory:
    """Writes the latest checkpoint as a complete model, with the averaged weights if it has them."""
    if not (state := load_latest_checkpoint(directory)):
        raise CT2Error(f"training left no checkpoint in {directory}")
    tensors = deserialize_tensors(initial_model.read_weights())
    for prefix in ("model/", "average/"):
        tensors |= {k.removeprefix(prefix): t for k, t in state.items() if k.startswith(prefix)}
    return ModelDirectory.write(destination, spec, serialize_tensors(tensors))


def _get_path(directory: Location, step: int) -> Location:
    return directory / f"step-{step:08d}.safetensors"


def _compute_checksum(state: dict[str, Tensor]) -> Tensor:
    checksum = hashlib.sha256()
    for name in sorted(state, key=to_stored_name):
        checksum.update(state[name].reshape(-1).numpy().data)
    return torch.tensor(list(checksum.digest()), dtype=torch.uint8)
