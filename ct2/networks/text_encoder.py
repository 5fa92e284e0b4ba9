"""A frozen BERT that gives each word of a caption one vector."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ct2.networks.attention import AttentionKernel
from ct2.networks.config import TEXT_ENCODERS

_VOCABULARY_SIZE, _TOKEN_BYTES, _POSITION_COUNT, _HEAD_COUNT, _EPS = 30_522, 24, 512, 12, 1e-12


class TokenBatch(NamedTuple):
    ids: Tensor  # [B, T]; 0 is padding
    pooling: Tensor  # [B, W, T], which averages subword tokens into words


class TextEncoder(nn.Module):
    """Does not use `transformers`, whose import takes longer than colorizing a photo."""

    def __init__(self, name: str, depth: int | None) -> None:
        super().__init__()
        width, max_depth = TEXT_ENCODERS[name]
        self.width = 2 * width
        # Stored as a tensor, so that the weights file is self-contained.
        vocabulary = torch.zeros(_VOCABULARY_SIZE, _TOKEN_BYTES, dtype=torch.uint8)
        self.vocabulary = nn.Parameter(vocabulary, requires_grad=False)
        self.token_embedding = nn.Embedding(_VOCABULARY_SIZE, width)
        self.positions = nn.Embedding(_POSITION_COUNT, width)
        self.norm = nn.LayerNorm(width, _EPS)
        self.layers = nn.ModuleList(_Layer(width) for _ in range(max_depth)[:depth])
        self.requires_grad_(False)

    def forward(self, tokens: TokenBatch) -> tuple[Tensor, Tensor]:
        """Returns word vectors [B, W, width], and a mask [B, W] that is false for padding.

        A vector's first half is context-free, which keeps the colors of one caption separate.
        """
        ids, pooling = tokens
        static = self.norm(self.token_embedding(ids) + self.positions.weight[: ids.shape[1]])
        contextual, mask = static, (ids != 0)[:, None, None]
        for layer in self.layers:
            contextual = layer(contextual, mask)
        return pooling @ torch.cat([static, contextual], dim=2), pooling.any(dim=2)


class _Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.proj = (nn.Linear(width, width) for _ in range(4))
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.norm1, self.norm2 = nn.LayerNorm(width, _EPS), nn.LayerNorm(width, _EPS)
        self.kernel = AttentionKernel()

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        projections = self.query(x), self.key(x), self.value(x)
        q, k, v = (p.unflatten(2, (_HEAD_COUNT, -1)).transpose(1, 2) for p in projections)
        x = self.norm1(x + self.proj(self.kernel(q, k, v, mask).transpose(1, 2).flatten(2)))
        return self.norm2(x + self.fc2(F.gelu(self.fc1(x))))
