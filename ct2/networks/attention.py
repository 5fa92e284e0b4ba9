"""Multi-head attention."""

import torch.nn.functional as F
from torch import Tensor, nn

# Replaces -inf: its softmax is exactly zero, but its product with zero is not NaN.
MASKED_LOGIT = -1e4
_HEAD_SIZE = 64


class AttentionKernel(nn.Module):
    """Scaled dot-product attention, as a module so that a runtime can substitute its kernel."""

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, dropout: float = 0.0
    ) -> Tensor:
        """Takes [B, heads, N, D]. A boolean `mask` allows keys; a float one adds to the logits."""
        return F.scaled_dot_product_attention(q, k, v, mask, dropout)


class SelfAttention(nn.Module):
    """The projections of multi-head attention. The caller selects the queries and the keys."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.kernel = AttentionKernel()
        self.head_count, self.dropout = max(1, width // _HEAD_SIZE), dropout

    def project_qkv(self, tokens: Tensor) -> Tensor:
        """Returns queries, keys and values as [3, B, heads, N, D]."""
        return self.qkv(tokens).unflatten(2, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)

    def apply_attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        heads = self.kernel(q, k, v, mask, self.dropout * self.training)
        return F.dropout(self.proj(heads.transpose(1, 2).flatten(2)), self.dropout, self.training)
