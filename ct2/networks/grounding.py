"""Locates each noun in the photo, for the light preset.

It has its own loss, because a few thousand photos are too few to learn that from the color loss.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_WIDTH = 96
# Inverse temperatures of a patch's softmax over the colors. Confident errors during training would
# teach the blocks to ignore it.
_TRAINING_SHARPNESS, _INFERENCE_SHARPNESS = 2, 8


class GroundingOutput(NamedTuple):
    queries: Tensor  # [B, N, D], one per patch
    keys: Tensor  # [B, W, D], one per word
    log_maps: Tensor  # [B, N, W], normalized over patches so that rare nouns are not outweighed


class Grounding(nn.Module):
    def __init__(self, feature_width: int, word_width: int, width: int) -> None:
        super().__init__()
        self.query, self.key = nn.Linear(feature_width, _WIDTH), nn.Linear(word_width, _WIDTH)
        self.color_projection = nn.Linear(2 + word_width, width, bias=False)
        nn.init.zeros_(self.color_projection.weight)

    def forward(self, features: Tensor, words: Tensor) -> GroundingOutput:
        queries, keys = self.query(features).float() * _WIDTH**-0.5, self.key(words).float()
        with torch.autocast(features.device.type, enabled=False):
            return GroundingOutput(queries, keys, (queries @ keys.mT).log_softmax(dim=1))

    def route_colors(self, log_maps: Tensor, occm: Tensor, words: Tensor) -> tuple[Tensor, Tensor]:
        """Returns an attention bias [B, N, W] from patches to colors, and a residual [B, N, width].

        The residual encodes whether a patch shows a colored object, and its color. With attention
        alone, some runs learn to ignore the words.
        """
        with torch.no_grad(), torch.autocast(occm.device.type, enabled=False):
            color_maps = (log_maps.exp() @ occm.square() + 1e-12).log()
        sharpness = _TRAINING_SHARPNESS if self.training else _INFERENCE_SHARPNESS
        bias = (sharpness * color_maps).log_softmax(dim=2)
        log_odds = color_maps.amax(dim=2, keepdim=True) + math.log(color_maps.shape[1])
        color = (bias.exp() * log_odds.sigmoid()) @ words
        inputs = torch.cat([log_odds.clamp(min=-4), F.relu(log_odds), color], dim=2)
        return bias, self.color_projection(inputs)
