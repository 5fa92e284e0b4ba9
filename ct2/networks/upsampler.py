"""Maps patch features to pixel features (section 3.3)."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ct2.networks.layout import gather_pixels, to_sequence

_PROBE_SAMPLE_SIZE = 160


def _build_blocks(widths: Sequence[int]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for in_width, out_width in pairwise(widths):
        layers += [nn.Conv2d(in_width, in_width, 3, padding=1), nn.BatchNorm2d(in_width)]
        layers += [nn.ReLU(inplace=True), nn.ConvTranspose2d(in_width, out_width, 4, 2, padding=1)]
        layers += [nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


class FullUpsampler(nn.Module):
    """The paper's four blocks at full width. The output is 16 times the patch grid."""

    scale = 16

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.layers = _build_blocks([width] * 5)

    def forward(self, grid: Tensor, lightness: Tensor, pixel_indices: Tensor | None) -> Tensor:
        """Returns [B, P, width]. The last layer is half the cost, so it skips unselected pixels."""
        if pixel_indices is None:
            return to_sequence(self.layers(grid))
        return self._sample_last_layer(self.layers[:-1](grid), pixel_indices)

    def project_pixels(self, grid: Tensor, compute_probes: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns each pixel's products [B, P, K] with probes that are folded into the last layer.

        `compute_probes` maps a sample of the pixels to the probes [B, K, width].
        """
        layer: Any = self.layers[-1]
        features, products = self.layers[:-1](grid), []
        pixel_count = 4 * features.shape[2] * features.shape[3]
        sample = torch.randperm(pixel_count, generator=torch.Generator().manual_seed(0))
        sample = sample[:_PROBE_SAMPLE_SIZE].to(grid.device).expand(len(grid), -1)
        all_probes = compute_probes(self._sample_last_layer(features, sample))
        for image, probes in zip(features.split(1), all_probes, strict=True):
            kernel = (layer.weight.permute(0, 2, 3, 1) @ probes.T).permute(0, 3, 1, 2)
            products.append(F.conv_transpose2d(image, kernel, probes @ layer.bias, 2, 1))
        return to_sequence(products[0] if len(products) == 1 else torch.cat(products))

    def _sample_last_layer(self, features: Tensor, pixel_indices: Tensor) -> Tensor:
        layer: Any = self.layers[-1]
        height, width = features.shape[2:]
        y, x = pixel_indices // (2 * width) + 1, pixel_indices % (2 * width) + 1
        # A pixel sums 2 × 2 inputs, through the quarter of the kernel that its parity selects.
        quarter = torch.arange(4, device=pixel_indices.device)
        row = (y[..., None] // 2 - quarter // 2).flatten(1)
        column = (x[..., None] // 2 - quarter % 2).flatten(1)
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        inputs = gather_pixels(to_sequence(features), (row * width + column) * inside)
        inputs = (inputs * inside[..., None]).view(*pixel_indices.shape, -1)
        kernel = layer.weight.unflatten(3, (2, 2)).unflatten(2, (2, 2)).permute(2, 4, 0, 3, 5, 1)
        outputs = inputs @ kernel.reshape(4 * self.width, -1)
        parity = (y % 2 * 2 + x % 2)[..., None, None].expand(-1, -1, 1, self.width)
        return outputs.unflatten(2, (4, -1)).gather(2, parity).squeeze(2) + layer.bias


class RegressionHead(nn.Module):
    """The head that carries the smooth L1 loss in the authors' release. Only training uses it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        divisors = {192: (2, 4, 8, 8), 1024: (4, 16, 64, 256)}.get(width, (2, 4, 8, 16))
        widths = [width, *(width // divisor for divisor in divisors)]
        self.layers = _build_blocks(widths).append(nn.Conv2d(widths[-1], 2, 3, padding=1))

    def forward(self, grid: Tensor) -> Tensor:
        """Returns ab / 110 as [B, 2, H, W]."""
        return self.layers(grid).tanh()


class SlimUpsampler(nn.Module):
    """Two narrowing blocks. The output is 4 times the patch grid, which suffices for chroma.

    Skip connections from L* let colors follow edges inside a patch. There is no batch norm, so the
    gradients do not depend on how a batch is split over workers.
    """

    scale = 4
    width = 48

    def __init__(self, width: int) -> None:
        super().__init__()
        self.fine_skip = nn.Conv2d(1, 16, 4, stride=2, padding=1)
        self.coarse_skip = nn.Conv2d(16, 32, 4, stride=2, padding=1)
        self.coarse = _SlimBlock(width, 32, 96)
        self.fine = _SlimBlock(96, 16, self.width)

    def forward(self, grid: Tensor, lightness: Tensor, pixel_indices: Tensor | None) -> Tensor:
        size = [2 * self.scale * side for side in grid.shape[2:]]
        resized = F.interpolate((lightness - 50) / 25, size, mode="bilinear", antialias=True)
        skip = F.gelu(self.fine_skip(resized))
        pixels = self.fine(self.coarse(grid, F.gelu(self.coarse_skip(skip))), skip)
        return gather_pixels(to_sequence(pixels), pixel_indices)


class _SlimBlock(nn.Module):
    def __init__(self, in_width: int, skip_width: int, out_width: int) -> None:
        super().__init__()
        self.reduction = nn.Conv2d(in_width, out_width, 1)
        self.fusion = nn.Conv2d(out_width + skip_width, out_width, 3, padding=1)

    def forward(self, features: Tensor, skip: Tensor) -> Tensor:
        features = F.interpolate(self.reduction(features), scale_factor=2, mode="bilinear")
        return features + F.gelu(self.fusion(torch.cat([features, skip], dim=1)))
