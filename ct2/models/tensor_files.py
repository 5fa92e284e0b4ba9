"""Reads and writes tensors, and maps the names in stored files to the modules' attribute names."""

import re
import zipfile
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ct2.errors import CT2Error
from ct2.storage import Location

# The parent module as a pattern, the stored name, and the attribute name. A stored name is part of
# the format, and of every model's digest, so renaming an attribute adds a row here.
_RENAMED_ATTRIBUTES = (
    (r"upsampler", "see_fine", "fine_skip"),
    (r"upsampler", "see_coarse", "coarse_skip"),
    (r"upsampler\.\w+", "narrow", "reduction"),
    (r"upsampler\.\w+", "mix", "fusion"),
    (r"language", "sight", "image_projection"),
    (r"language\.grounding", "marker", "color_projection"),
    (r"language\.occm", "by_offset", "offset_bias"),
    (r"language\.text", "pieces", "token_embedding"),
    (r"language\.text\.layers\.\d+", "mix", "proj"),
    (r"language\.text\.layers\.\d+", "widen", "fc1"),
    (r"language\.text\.layers\.\d+", "narrow", "fc2"),
)


def serialize_tensors(tensors: dict[str, Tensor]) -> bytes:
    stored = {to_stored_name(name): t.detach().cpu().contiguous() for name, t in tensors.items()}
    return safetensors.torch.save(stored)


def deserialize_tensors(data: bytes) -> dict[str, Tensor]:
    return {_to_attribute_name(name): t for name, t in safetensors.torch.load(data).items()}


def to_stored_name(name: str) -> str:
    for parent, stored, attribute in _RENAMED_ATTRIBUTES:
        name = re.sub(rf"\b({parent}\.){attribute}\b", rf"\g<1>{stored}", name)
    return name


def _to_attribute_name(name: str) -> str:
    for parent, stored, attribute in _RENAMED_ATTRIBUTES:
        name = re.sub(rf"\b({parent}\.){stored}\b", rf"\g<1>{attribute}", name)
    return name


def load_torch_file(location: Location) -> Any:
    """Reads a file that `torch.save` wrote, without running code from it."""
    with location.open() as file:
        if not zipfile.is_zipfile(file):
            raise CT2Error(
                f"{location} is truncated, or predates PyTorch 1.6, whose format cannot be loaded "
                "safely. If you trust the file, load it and save it again with torch.save"
            )
        file.seek(0)
        try:
            return torch.load(file, "cpu", weights_only=True)
        except Exception as error:  # unpickling raises many exception types
            raise CT2Error(
                f"{location} is corrupt, or holds more than tensors and plain values "
                f"({type(error).__name__})"
            ) from None
