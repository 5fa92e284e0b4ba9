"""The color encoder (section 3.2) and the color transformer with its color attention (3.3)."""

import torch
import torch.nn.functional as F
from timm.layers import Mlp
from torch import Tensor, nn

from ct2.color.tokens import GRID_SIZE, TOKEN_CELL, TOKEN_COUNT
from ct2.networks.attention import SelfAttention
from ct2.networks.layout import to_grid, to_sequence

type PatchesAndColors = tuple[Tensor, Tensor]


class PositionEncoding(nn.Conv2d):
    """Conditional position encodings: a depthwise 3 × 3 convolution, added to its input."""

    def __init__(self, width: int) -> None:
        super().__init__(width, width, 3, padding=1, groups=width)

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class ColorEncoder(nn.Module):
    cells: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.empty(1, TOKEN_COUNT, width))
        nn.init.trunc_normal_(self.tokens, std=0.02)
        self.position = PositionEncoding(width)
        self.register_buffer("cells", torch.from_numpy(TOKEN_CELL), persistent=False)

    def forward(self) -> Tensor:
        """Returns [1, 313, C]. The position encoding convolves the tokens on the ab plane."""
        plane = self.tokens.new_zeros(1, GRID_SIZE * GRID_SIZE, self.tokens.shape[2])
        plane = plane.index_copy(1, self.cells, self.tokens)
        return to_sequence(self.position(to_grid(plane, GRID_SIZE)))[:, self.cells]


class ColorAttention(SelfAttention):
    """Equation 4, as two attentions: the patches' rows of the matrix, and the colors'."""

    def __init__(self, width: int, dropout: float, shared_colors: bool) -> None:
        super().__init__(width, dropout)
        self.shared_colors = shared_colors

    def forward(self, patches: Tensor, colors: Tensor, mask: Tensor | None) -> PatchesAndColors:
        """`mask` [B, N, 313] is equation 1's. Without one, patches attend only to each other."""
        patch_q, patch_k, patch_v = self.project_qkv(patches)
        if mask is None:
            return self.apply_attention(patch_q, patch_k, patch_v, None), colors
        color_q, color_k, color_v = self.project_qkv(colors)
        batch, patch_count = patches.shape[:2]
        patch_mask = F.pad(mask, (patch_count, 0), value=True)[:, None]
        keys = torch.cat([patch_k, color_k.expand(batch, -1, -1, -1)], dim=2)
        values = torch.cat([patch_v, color_v.expand(batch, -1, -1, -1)], dim=2)
        patches = self.apply_attention(patch_q, keys, values, patch_mask)
        if self.shared_colors:
            return patches, self.apply_attention(color_q, color_k, color_v, None)
        color_mask = F.pad(mask.mT, (0, TOKEN_COUNT), value=True)[:, None]
        color_q = color_q.expand(batch, -1, -1, -1)
        return patches, self.apply_attention(color_q, keys, values, color_mask)


class ColorBlock(nn.Module):
    def __init__(self, width: int, dropout: float, shared_colors: bool) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = ColorAttention(width, dropout, shared_colors)
        self.mlp = Mlp(width, 4 * width, drop=dropout)

    def forward(self, patches: Tensor, colors: Tensor, mask: Tensor | None) -> PatchesAndColors:
        patch_update, color_update = self.attn(self.norm1(patches), self.norm1(colors), mask)
        patches, colors = patches + patch_update, colors + color_update
        return patches + self.mlp(self.norm2(patches)), colors + self.mlp(self.norm2(colors))


class ColorTransformer(nn.Module):
    def __init__(
        self, encoder_width: int, width: int, depth: int, dropout: float, shared_colors: bool
    ) -> None:
        super().__init__()
        self.project = nn.Linear(encoder_width, width)
        self.position = PositionEncoding(width)
        self.blocks = nn.ModuleList(ColorBlock(width, dropout, shared_colors) for _ in range(depth))
        self.patch_out = nn.Conv2d(width, width, 3, padding=1)
        self.color_out = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.trunc_normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)

    def project_patches(self, features: Tensor, row_count: int) -> Tensor:
        return to_sequence(self.position(to_grid(self.project(features), row_count)))

    def forward(
        self, patches: Tensor, row_count: int, colors: Tensor, mask: Tensor | None
    ) -> PatchesAndColors:
        """Takes patches [B, N, C]. Returns their grid [B, C, row_count, columns] and the colors."""
        for block in self.blocks:
            patches, colors = block(patches, colors, mask)
        patches = to_sequence(self.patch_out(to_grid(patches, row_count)))
        return to_grid(self.norm(patches), row_count), self.norm(self.color_out(colors))
