"""Hasler and Süsstrunk's colorfulness metric, with absolute values as in CT² and DDColor."""

import math

import numpy as np

from ct2.color.lab import flatten_readonly, jit_kernel


def compute_colorfulness(rgb: np.ndarray) -> float:
    """Scores uint8 RGB [H, W, 3]: 0 for gray, about 37 for a typical ImageNet photo."""
    sums = _sum_opponent_channels(flatten_readonly(rgb))
    rg, yb, mean_square = (total / (rgb.size // 3) for total in sums)
    squared_mean = (rg * rg + yb * yb) / 4
    return math.sqrt(max(mean_square / 4 - squared_mean, 0)) + 0.3 * math.sqrt(squared_mean)


@jit_kernel
def _sum_opponent_channels(rgb: np.ndarray) -> tuple[int, int, int]:
    """Sums the opponent channels and their squares. They are doubled, to stay integers."""
    total_rg = total_yb = total_squares = np.int64(0)
    for i in range(len(rgb) // 3):
        r, g, b = np.int32(rgb[3 * i]), np.int32(rgb[3 * i + 1]), np.int32(rgb[3 * i + 2])
        rg, yb = 2 * abs(r - g), abs(r + g - 2 * b)
        total_rg += rg
        total_yb += yb
        total_squares += rg * rg + yb * yb
    return int(total_rg), int(total_yb), int(total_squares)
