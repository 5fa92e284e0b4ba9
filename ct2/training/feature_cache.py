"""Caches a frozen encoder's features on the worker's disk, so later epochs skip the encoder."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ct2.networks.encoder import ImageEncoder


class FeatureCache:
    """A file's path hashes the encoder's weights and the input's pixels, so it cannot be stale."""

    def __init__(self, directory: Path, encoder: ImageEncoder, bf16: bool) -> None:
        config = encoder.taps, encoder.mean, encoder.std, encoder.vit.blocks[0].norm1.eps
        key = hashlib.sha256(repr((*config, "bf16" if bf16 else "fp32")).encode())
        for tensor in encoder.state_dict().values():
            key.update(tensor.contiguous().numpy())
        self.directory = directory / key.hexdigest()[:16]
        self.patch_size, self.width = encoder.patch_size, encoder.width

    def load_features(
        self, gray: np.ndarray, lightness: Tensor, encode: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Returns the features of `gray` [B, H, W], rounded to float16. Misses call `encode`."""
        features = np.empty((len(gray), gray[0].size // self.patch_size**2, self.width), np.float16)
        keys = [
            hashlib.sha256(b"%d" % len(image) + image.tobytes()).hexdigest()[:32] for image in gray
        ]
        paths = [self.directory / key[:2] / key for key in keys]
        if misses := [row for row, path in enumerate(paths) if not _read_into(path, features[row])]:
            features[misses] = encode(lightness[misses]).half().numpy()
            for row in misses:  # not atomic: a partial file has another size, and so is a miss
                paths[row].parent.mkdir(parents=True, exist_ok=True)
                paths[row].write_bytes(features[row].data)
        return torch.from_numpy(features).float()


def _read_into(path: Path, array: np.ndarray) -> bool:
    try:
        with path.open("rb", buffering=0) as file:
            return file.readinto(array.data) == array.nbytes
    except FileNotFoundError:
        return False
