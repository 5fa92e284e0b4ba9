"""Selects the kernels for a network. This happens once, before any forward pass."""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Attention
from torch import Tensor, nn

from ct2.networks.attention import MASKED_LOGIT, AttentionKernel
from ct2.networks.encoder import ImageEncoder
from ct2.networks.lora import merge_adapters

_TYPICAL_TOKEN_COUNT = 256
_MAX_UNFUSED_TOKENS = 2_000  # beyond it, the attention matrix exceeds the CPU cache


def disable_tf32(device: torch.device, bf16: bool) -> None:
    """Makes fp32 exact on a GPU, whose convolutions otherwise round to TF32's 10 bits."""
    if device.type == "cuda" and not bf16:
        torch.backends.cudnn.allow_tf32 = False


def compile_encoder(encoder: ImageEncoder, dynamic: bool | None = None) -> None:
    """Compiles each block on its first call. They share their graphs, so one compilation serves all."""
    for block in encoder.vit.blocks:
        block.compile(dynamic=dynamic)


def select_attention_kernels(network: nn.Module, device: torch.device, bf16: bool) -> None:
    """Without AMX, torch's fused bf16 kernel for CPUs is 2.4 times slower than two products."""
    if device.type != "cpu" or not bf16 or torch.cpu.get_capabilities().get("amx_bf16"):
        return
    for module in network.modules():
        if isinstance(module, AttentionKernel):
            module.forward = _compute_unfused_attention  # type: ignore[method-assign]
        elif isinstance(module, Attention):
            fused, unfused = copy.copy(module), copy.copy(module)  # these share the weights
            unfused.fused_attn = False
            module.forward = partial(_dispatch_timm_attention, fused, unfused)


def prepack_weights(frozen: nn.Module, bf16: bool) -> None:
    """Converts and reorders frozen weights in place, on their device. They cannot be saved after."""
    merge_adapters(frozen)
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    can_pack = is_x86 and torch.backends.mkldnn.is_available()
    can_pack = can_pack and (not bf16 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    for parent in list(frozen.modules()):
        for name, module in parent.named_children():
            if bf16 and isinstance(module, nn.Linear | nn.Conv2d | nn.ConvTranspose2d):
                module.bfloat16()
            # The color query's maps have no bias, and folding reads their weights.
            has_bias = isinstance(module, nn.Linear) and module.bias is not None
            if can_pack and has_bias and module.weight.is_cpu:
                setattr(parent, name, _PackedLinear(module))


def _dispatch_timm_attention(fused: Any, unfused: Any, x: Tensor, **options: Any) -> Tensor:
    return (fused if x.shape[1] > _MAX_UNFUSED_TOKENS else unfused)(x, **options)


def _compute_unfused_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, dropout: float = 0.0
) -> Tensor:
    if q.shape[2] > _MAX_UNFUSED_TOKENS:
        return F.scaled_dot_product_attention(q, k, v, mask, dropout)
    scores = (q * q.shape[3] ** -0.5) @ k.mT
    if mask is not None:
        scores += mask if mask.is_floating_point() else (~mask).to(scores.dtype) * MASKED_LOGIT
    return F.dropout(scores.softmax(dim=3), dropout, dropout > 0) @ v


class _PackedLinear(nn.Module):
    """oneDNN's product. In fp32 on Zen 5, it is 2.5 times as fast as torch's default, MKL."""

    def __init__(self, linear: Any) -> None:
        super().__init__()
        weight, self.bias = linear.weight.detach(), linear.bias.detach()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_TOKEN_COUNT)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.bias.dtype)
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")
