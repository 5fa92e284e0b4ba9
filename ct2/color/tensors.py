"""Lab conversion in torch, so that training transfers uint8 and converts on the device."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from ct2.color import srgb


def gray_to_lightness(gray: Tensor) -> Tensor:
    """Converts uint8 gray levels to L*."""
    return _get_tables(gray.device)[0][gray.int()]


def rgb_to_lab(rgb: Tensor) -> Tensor:
    """Converts uint8 sRGB [..., 3] to Lab [..., 3]."""
    _, linear, matrix, _ = _get_tables(rgb.device)
    with torch.autocast(rgb.device.type, enabled=False):
        xyz = linear[rgb.int()] @ matrix
    f = torch.where(xyz > srgb.KNEE**3, xyz ** (1 / 3), xyz * srgb.SLOPE + srgb.OFFSET)
    fx, fy, fz = f.unbind(-1)
    return torch.stack([116 * fy - 16, 500 * (fx - fy), 200 * (fy - fz)], dim=-1)


def lab_to_rgb(lab: Tensor) -> Tensor:
    """Converts Lab [..., 3] to sRGB from 0 to 1, differentiably. It clips to the gamut."""
    fy = (lab[..., 0] + 16) / 116
    f = torch.stack([fy + lab[..., 1] / 500, fy, fy - lab[..., 2] / 200], dim=-1)
    xyz = torch.where(f > srgb.KNEE, f**3, (f - srgb.OFFSET) / srgb.SLOPE)
    with torch.autocast(lab.device.type, enabled=False):
        linear = (xyz @ _get_tables(lab.device)[3]).clamp(0, 1)
    curved = 1.055 * linear.clamp(min=0.0031308) ** (1 / 2.4) - 0.055
    return torch.where(linear > 0.0031308, curved, 12.92 * linear)


@cache
def _get_tables(device: torch.device) -> list[Tensor]:
    dtype = np.dtype(np.uint8)
    tables = srgb.get_lightness_table(dtype), srgb.get_linear_table(dtype)
    matrices = srgb.XYZ_FROM_RGB.T, srgb.RGB_FROM_XYZ.T
    return [torch.tensor(table, device=device) for table in (*tables, *matrices)]
