"""The image encoder of section 3.1: a timm ViT that reads the luminance."""

from functools import partial
from typing import Self

import timm
import torch
from timm.layers import DropPath
from timm.models import VisionTransformer
from torch import Tensor, nn

from ct2.errors import UsageError
from ct2.networks.config import Architecture
from ct2.networks.lora import add_adapters, is_adapter


class ImageEncoder(nn.Module):
    def __init__(self, architecture: Architecture, drop_path: float = 0.0) -> None:
        super().__init__()
        name, size, depth = architecture.encoder, architecture.size, architecture.encoder_depth
        if not (timm.is_model(name) and name.startswith(("vit_", "deit", "test_vit"))):
            raise UsageError(f"model.encoder: {name!r} is not a timm vision transformer")
        vit = timm.create_model(
            name,
            num_classes=0,
            img_size=size,
            dynamic_img_size=True,
            drop_path_rate=drop_path,
            norm_layer=partial(nn.LayerNorm, eps=architecture.norm_eps),
            **({"depth": depth} if depth else {}),
        )
        if not isinstance(vit, VisionTransformer):
            raise UsageError(f"model.encoder: {name!r} is not a plain vision transformer")
        if architecture.lora_rank:
            add_adapters(vit.blocks, architecture.lora_rank)
        for module_name, module in list(vit.named_modules()):
            if isinstance(module, DropPath):
                vit.set_submodule(module_name, _DropPath(module.drop_prob))
        self.vit = vit
        self.patch_size: int = vit.patch_embed.patch_size[0]
        if size % self.patch_size:
            raise UsageError(f"model.size must be a multiple of {self.patch_size}, not {size}")
        self.taps = sorted({max(0, round(tap * len(vit.blocks)) - 1) for tap in architecture.taps})
        self.width: int = vit.embed_dim * len(self.taps)
        self.mean, self.std = architecture.input_mean, architecture.input_std

    def forward(self, lightness: Tensor) -> Tensor:
        """Maps L* [B, 1, H, W] to patch features [B, N, width]."""
        channels = [(lightness / 100 - m) / s for m, s in zip(self.mean, self.std, strict=True)]
        features = self.vit.forward_intermediates(
            torch.cat(channels, dim=1),
            indices=self.taps,
            norm=True,
            stop_early=True,
            output_fmt="NLC",
            intermediates_only=True,
        )
        return torch.cat(features, dim=2)

    def set_trainable_blocks(self, weight_count: int | None, adapter_count: int | None) -> None:
        """Trains the weights and the adapters of that many last blocks each.

        None is all blocks, and for the weights also the embeddings.
        """
        self.requires_grad_(weight_count is None)
        self.vit.norm.requires_grad_(weight_count != 0)
        for depth, block in enumerate(reversed(self.vit.blocks)):
            for name, parameter in block.named_parameters():
                count = adapter_count if is_adapter(name) else weight_count
                parameter.requires_grad_(count is None or depth < count)
        # These only serve the pooled output, and DDP rejects a parameter without a gradient.
        for module in filter(None, (self.vit.attn_pool, self.vit.fc_norm)):
            module.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for block in self.vit.blocks:  # disables drop path in the frozen blocks
            block.train(mode and any(p.requires_grad for p in block.parameters()))
        return self


class _DropPath(nn.Module):
    """Holds its rate in a tensor, so that blocks with different rates share one compiled graph."""

    keep_probability: Tensor

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.register_buffer("keep_probability", torch.tensor(1 - rate), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        is_kept = torch.rand(len(x), 1, 1, device=x.device) < self.keep_probability
        return x * (is_kept / self.keep_probability).to(x.dtype)
