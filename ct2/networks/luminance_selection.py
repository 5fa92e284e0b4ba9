"""The luminance-selecting module of section 3.3, as a band index per pixel and one table."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ct2.color.tokens import BAND_COUNT, BAND_WIDTH
from ct2.networks.attention import MASKED_LOGIT


def compute_pixel_bands(lightness: Tensor, size: tuple[int, int], indices: Tensor | None) -> Tensor:
    """Returns the luminance bands [B, P] of L* [B, 1, H, W] at `size`, for the pixels `indices`."""
    bands = _quantize_lightness(F.interpolate(lightness, size, mode="area")).flatten(1)
    return bands if indices is None else bands.gather(1, indices)


class LuminanceSelection(nn.Module):
    allowed: Tensor  # [bands, 313]

    def __init__(self, allowed: Tensor) -> None:
        super().__init__()
        self.register_buffer("allowed", allowed, persistent=False)

    def compute_patch_mask(self, lightness: Tensor, patch_size: int) -> Tensor:
        """Equation 1: returns [B, N, 313], true for the tokens that any pixel of a patch allows."""
        bands = torch.arange(BAND_COUNT, device=lightness.device).view(1, BAND_COUNT, 1, 1)
        band_fractions = F.avg_pool2d((_quantize_lightness(lightness) == bands).float(), patch_size)
        return band_fractions.flatten(2).mT @ self.allowed.float() > 0

    def mask_logits(self, logits: Tensor, bands: Tensor) -> Tensor:
        """Adds equation 5's mask to `logits` [B, P, 313] by a product, without materializing it."""
        one_hot = bands.reshape(-1, 1) == torch.arange(BAND_COUNT, device=bands.device)
        with torch.autocast(logits.device.type, enabled=False):
            rows = logits.flatten(0, 1).float()
            return torch.addmm(rows, one_hot.float(), ~self.allowed * MASKED_LOGIT).view_as(logits)


def _quantize_lightness(lightness: Tensor) -> Tensor:
    return (lightness / BAND_WIDTH).long().clamp(0, BAND_COUNT - 1)
