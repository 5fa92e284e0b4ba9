"""Equation 5's scores: pixels [B, P, D] against colors [B or 1, 313, C], giving [B, P, 313]."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ct2.color.tokens import TOKEN_COUNT

PROBE_COUNT = 384
_BASIS_SIZE = PROBE_COUNT - TOKEN_COUNT


class ColorQuery(nn.Module):
    """Cosine similarities, then `calibrate`, because raw cosines give a nearly flat softmax."""

    def __init__(self, pixel_width: int, color_width: int, dim: int, calibrate: nn.Module) -> None:
        super().__init__()
        self.pixel_map = nn.Linear(pixel_width, dim, bias=False)
        self.color_map = nn.Linear(color_width, dim, bias=False)
        self.calibrate = calibrate
        for linear in (self.pixel_map, self.color_map):
            nn.init.normal_(linear.weight, std=linear.in_features**-0.5)

    def forward(self, pixels: Tensor, colors: Tensor | None) -> Tensor:
        """Without `colors`, `pixels` holds each pixel's products with `compute_probes`."""
        if colors is None:
            products, projections = pixels.float().split([TOKEN_COUNT, _BASIS_SIZE], dim=2)
            return self.calibrate(products / projections.norm(dim=2, keepdim=True).clamp(min=1e-12))
        pixels = F.normalize(self.pixel_map(pixels), dim=2)
        colors = F.normalize(self.color_map(colors), dim=2)
        return self.calibrate((pixels @ colors.mT.squeeze(0)).float())

    def compute_probes(self, pixels: Tensor, colors: Tensor) -> Tensor:
        """Returns vectors [B, PROBE_COUNT, D] whose products with a pixel determine its scores.

        The first 313 are the colors. The rest are a basis of the sampled `pixels`, which estimates
        a pixel's norm. An estimate suffices, because the LayerNorm cancels the norm up to its eps.
        """
        spanning, held_out = self.pixel_map(pixels).float().tensor_split([_BASIS_SIZE], dim=1)
        basis = torch.linalg.qr(spanning.mT).Q
        norm_fraction = (F.normalize(held_out, dim=2) @ basis).norm(dim=2, keepdim=True)
        colors = F.normalize(self.color_map(colors), dim=2).expand(len(pixels), -1, -1)
        probes = torch.cat([colors, basis.mT / norm_fraction.mean(1, keepdim=True)], dim=1)
        return probes @ self.pixel_map.weight


class ScaleAndBias(nn.Module):
    """A learned temperature, and a bias that is initialized to the log prior."""

    def __init__(self, prior: Tensor) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor([math.log(10.0)]))
        self.bias = nn.Parameter((prior + 1e-5).log())

    def forward(self, cosines: Tensor) -> Tensor:
        return torch.addcmul(self.bias, cosines, self.log_scale.exp())


class Classifier(nn.Module):
    """Table 3's "w/o color query": an MLP that ignores the color tokens."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, TOKEN_COUNT))

    def forward(self, pixels: Tensor, colors: Tensor) -> Tensor:
        return self.mlp(pixels)
