"""L-CoDer's color-object decoupling transformer, which conditions the patches on a caption."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from timm.layers import Mlp
from torch import Tensor, nn

from ct2.networks.attention import MASKED_LOGIT, SelfAttention
from ct2.networks.config import Architecture
from ct2.networks.grounding import Grounding, GroundingOutput
from ct2.networks.text_encoder import TextEncoder, TokenBatch

_OCCM_WIDTH = 64
_FULL_PAIR_PROBABILITY = 0.2
_MAX_OFFSET = 8  # in words; more distant pairs share one bias
_OFFSET_GAIN = 10  # the biases must reach several units early in training


class CaptionAttention(NamedTuple):
    """The intermediate results of each layer. Without decoupling, the lists are empty."""

    word_mask: Tensor  # [B, W], false for padding
    occms: list[Tensor]  # logits [B, object, color]
    maps: list[Tensor]  # logits [B, N, W] from patches to objects, if requested
    grounding: GroundingOutput | None


class Occm(nn.Module):
    """The object-color corresponding matrix: a biaffine score for every pair of words."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.objects, self.colors = (
            nn.Sequential(nn.LayerNorm(width), Mlp(width, 2 * _OCCM_WIDTH, _OCCM_WIDTH))
            for _ in range(2)
        )
        self.bias = nn.Parameter(torch.tensor([-6.0]))
        self.offset_bias = nn.Parameter(torch.zeros(2 * _MAX_OFFSET + 1))

    def forward(self, objects: Tensor, colors: Tensor) -> Tensor:
        indices = torch.arange(objects.shape[-2], device=objects.device)
        offsets = (indices[:, None] - indices).clamp(-_MAX_OFFSET, _MAX_OFFSET) + _MAX_OFFSET
        bias = self.bias + _OFFSET_GAIN * self.offset_bias[offsets]
        return (self.objects(objects) @ self.colors(colors).mT).float() + bias


class DecouplingBlock(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = SelfAttention(width, dropout)
        self.mlp = Mlp(width, 4 * width, drop=dropout)

    def forward(
        self, patches: Tensor, words: Tensor, occm: Tensor | None, bias: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """`words` holds the object tokens, then the color tokens. They update only with a `mask`.

        `bias` [B, N or 1, W] is added to the logits from patches to words.
        """
        patch_q, patch_k, patch_v = self.attn.project_qkv(self.norm1(patches))
        word_q, word_k, word_v = self.attn.project_qkv(self.norm1(words))
        keys, values, word_count = word_k, word_v, bias.shape[2]
        if occm is not None:
            # Multiplying the logits by the OCCM equals giving each color its objects' keys. The
            # keys are averaged over the objects, and a word with no object contributes no value.
            object_count = occm.sum(dim=1)[:, None, :, None]
            keys = (occm.mT[:, None] / object_count.clamp(min=1)) @ word_k[:, :, :word_count]
            values = word_v[:, :, word_count:] * object_count.clamp(max=1).to(word_v.dtype)
        bias = F.pad(bias, (patches.shape[1], 0))[:, None]
        keys, values = torch.cat([patch_k, keys], dim=2), torch.cat([patch_v, values], dim=2)
        patches = patches + self.attn.apply_attention(patch_q, keys, values, bias)
        if mask is not None:
            keys, values = torch.cat([patch_k, word_k], dim=2), torch.cat([patch_v, word_v], dim=2)
            words = words + self.attn.apply_attention(word_q, keys, values, mask)
            words = words + self.mlp(self.norm2(words))
        return patches + self.mlp(self.norm2(patches)), words

    def compute_object_map(self, patches: Tensor, objects: Tensor) -> Tensor:
        q = self.attn.project_qkv(self.norm1(patches))[0]
        k = self.attn.project_qkv(self.norm1(objects))[1]
        return (q @ k.mT).float().mean(dim=1) * q.shape[3] ** -0.5


class DecouplingTransformer(nn.Module):
    def __init__(
        self, config: Architecture, text_encoder: str, image_width: int, width: int, dropout: float
    ) -> None:
        super().__init__()
        # A CT²'s patches encode color, not object identity, so the light preset adds the features.
        is_light = config.head != "lcoder"
        self.image_projection = nn.Linear(image_width, width) if is_light else None
        self.evolution, self.bidirection = config.evolution, config.bidirection
        self.text = TextEncoder(text_encoder, config.text_depth)
        color_width = self.text.width // 2 if is_light else self.text.width
        in_widths = (self.text.width, color_width)[: 1 + config.decoupling]
        self.tokens = nn.ModuleList(Mlp(size, width, width, drop=dropout) for size in in_widths)
        self.types = nn.Parameter(torch.zeros(1 + len(in_widths), 1, width))
        self.occm = Occm(width) if config.decoupling else None
        has_grounding = is_light and config.decoupling
        self.grounding = Grounding(image_width, color_width, width) if has_grounding else None
        blocks = [DecouplingBlock(width, dropout) for _ in range(config.caption_depth)]
        self.blocks = nn.ModuleList(blocks)
        # Each block starts as the identity, so adding them to a trained CT² keeps its output.
        for name, parameter in self.blocks.named_parameters():
            if "attn.proj" in name or "fc2" in name:
                nn.init.zeros_(parameter)

    def forward(
        self, patches: Tensor, features: Tensor, tokens: TokenBatch, with_maps: bool = False
    ) -> tuple[Tensor, CaptionAttention]:
        words, mask = self.text(tokens)
        if self.image_projection is None:
            return self._run_blocks(patches, (words, words), mask, None, with_maps)
        # A contextual color token would carry all of the caption's colors.
        static, inputs = words.chunk(2, dim=2)[0], patches + self.image_projection(features)
        grounding = self.grounding(features, static) if self.grounding else None
        outputs, attention = self._run_blocks(inputs, (words, static), mask, grounding, with_maps)
        residual = outputs - inputs
        if attention.occms:  # the gate: a caption with no color leaves the patches unchanged
            pairs = self._compute_pair_weights(attention.occms[0], mask)
            residual = residual * pairs.amax((1, 2), keepdim=True)
        return patches + residual, attention

    def _compute_pair_weights(self, logits: Tensor, word_mask: Tensor) -> Tensor:
        weights = logits.sigmoid() * (word_mask[:, :, None] & word_mask[:, None])
        if self.image_projection and not self.training:
            # Normalized, so that a rare wording such as `the car is red` gives the full color.
            return weights / weights.amax(dim=1, keepdim=True).clamp(min=_FULL_PAIR_PROBABILITY)
        return weights

    def _run_blocks(
        self,
        patches: Tensor,
        word_vectors: tuple[Tensor, Tensor],
        word_mask: Tensor,
        grounding: GroundingOutput | None,
        with_maps: bool,
    ) -> tuple[Tensor, CaptionAttention]:
        patches, word_count = patches + self.types[0], word_mask.shape[1]
        typed = [mlp(word_vectors[i]) + self.types[1 + i] for i, mlp in enumerate(self.tokens)]
        words = torch.cat(typed, dim=1)
        # A word attends to the image and to tokens of its own type.
        types = torch.arange(words.shape[1], device=words.device) // word_count
        mask = (types[:, None] == types) & word_mask.repeat(1, len(self.tokens))[:, None]
        mask = F.pad(mask, (patches.shape[1], 0), value=self.bidirection)[:, None]
        occms, maps = [], []
        for block in self.blocks:
            occm, bias = None, ~word_mask[:, None] * MASKED_LOGIT
            if self.occm:
                occms.append(self.occm(words[:, :word_count], words[:, word_count:]))
                occm = self._compute_pair_weights(occms[-1], word_mask)
                if grounding and self.grounding:
                    routing = self.grounding.route_colors(grounding.log_maps, occm, word_vectors[1])
                    bias, patches = bias + routing[0], patches + routing[1]
                if with_maps:
                    logits = block.compute_object_map(patches, words[:, :word_count])  # type: ignore[operator]
                    maps.append(logits + grounding.log_maps if grounding else logits)
            updates_words = self.evolution and block is not self.blocks[-1]
            patches, words = block(patches, words, occm, bias, mask if updates_words else None)
        return patches, CaptionAttention(word_mask, occms, maps, grounding)
