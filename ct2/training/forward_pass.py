"""Computes the losses of a batch. It is one module, so that DDP covers the objectives too."""

from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ct2.color.tensors import gray_to_lightness, rgb_to_lab
from ct2.inference.torch_predictor import TorchPredictor, stack_on_device
from ct2.networks.layout import gather_pixels, to_grid, to_sequence
from ct2.networks.network import Network
from ct2.training.feature_cache import FeatureCache
from ct2.training.objective import Objective, Targets

# `rgb` [B, H, W, 3] and `gray` [B, H, W] in uint8, and `pixel_positions` [B, P, 2] as y and x in
# [0, 1). With captions, also `caption` [B], and the `pairs` and `noun_indices` of `Targets`.
type Batch = dict[str, np.ndarray]
_CPU_ENCODER_BATCH_SIZE = 4  # its activations fit in the CPU cache


class ForwardPass(nn.Module):
    def __init__(
        self, network: Network, objectives: dict[str, Objective], bf16: bool, cache: Path | None
    ) -> None:
        super().__init__()
        self.network, self.objectives = network, nn.ModuleDict(objectives)
        self.predictor = TorchPredictor(network, bf16)
        self.cache = FeatureCache(cache, network.encoder, bf16) if cache else None

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        device = self.predictor.device
        tensors = {key: stack_on_device(batch[key], device) for key in batch.keys() - {"caption"}}
        lightness = gray_to_lightness(tensors["gray"])[:, None]
        dense = any(objective.needs_dense_ab for objective in self.objectives.values())
        pixel_indices, targets = self._build_targets(tensors, dense)
        tokens = self.predictor.tokenize_captions(list(batch.get("caption", ())))
        with self.predictor.enter_autocast():
            if self.cache:
                features = self.cache.load_features(batch["gray"], lightness, self._encode_image)
            else:
                features = self._encode_image(lightness)
            output = self.network(lightness, pixel_indices, tokens, features, dense)
        losses: dict[str, Tensor] = {}
        for objective in self.objectives.values():
            with self.predictor.enter_autocast() if objective.uses_autocast else nullcontext():
                losses |= objective(output, targets)
        return losses

    def _encode_image(self, lightness: Tensor) -> Tensor:
        if lightness.is_cpu and not any(p.requires_grad for p in self.network.encoder.parameters()):
            chunks = lightness.split(_CPU_ENCODER_BATCH_SIZE)
            return torch.cat(list(map(self.network.encode_image, chunks)))
        return self.network.encode_image(lightness)

    def _build_targets(self, tensors: dict[str, Tensor], dense: bool) -> tuple[Tensor, Targets]:
        """Returns the sampled pixels' indices [B, P] in the network's output, and the targets."""
        rgb, positions = tensors["rgb"], tensors["pixel_positions"]
        height, width = size = self.network.get_output_size(tensors["gray"])
        y, x = ((positions[..., i] * n).long().clamp(max=n - 1) for i, n in enumerate(size))
        indices, scale = y * width + x, self.network.pixels_per_patch
        resized = F.interpolate(rgb.permute(0, 3, 1, 2).float(), (height, width), mode="area")
        pixels = to_sequence(resized)
        ab = rgb_to_lab(gather_pixels(pixels, indices).round())[..., 1:]
        dense_ab = to_grid(rgb_to_lab(pixels.round())[..., 1:], height) if dense else None
        patches = y // scale * (width // scale) + x // scale
        labels = tensors.get("pairs"), tensors.get("noun_indices")
        return indices, Targets(rgb, ab, patches, *labels, dense_ab)
