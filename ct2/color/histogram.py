"""Exact pixel counts by luminance band and ab (Figures 3 and 4). Histograms merge by addition."""

import numpy as np

from ct2.color.lab import jit_kernel, to_lab
from ct2.color.tokens import AB_LIMIT, BAND_COUNT, BAND_WIDTH, TOKEN_COUNT, find_nearest_tokens

BIN_COUNT = 2 * AB_LIMIT
_CHUNK_PIXELS = 1 << 13  # small enough to stay in the CPU cache


def create_histogram() -> np.ndarray:
    """Returns zeros [band, a, b]. Bin (i, j) starts at a = i − AB_LIMIT, b = j − AB_LIMIT."""
    return np.zeros((BAND_COUNT, BIN_COUNT, BIN_COUNT), np.int64)


def add_to_histogram(histogram: np.ndarray, rgb: np.ndarray) -> None:
    pixels = rgb.reshape(-1, 3)
    for start in range(0, len(pixels), _CHUNK_PIXELS):
        _add_to_bins(*to_lab(pixels[start : start + _CHUNK_PIXELS]).T, histogram)


def count_tokens(histogram: np.ndarray) -> np.ndarray:
    """Returns counts [BAND_COUNT, TOKEN_COUNT], assigning each bin to its nearest token."""
    counts = np.zeros((TOKEN_COUNT, BAND_COUNT), np.int64)
    np.add.at(counts, find_nearest_tokens(1, 1).ravel(), histogram.reshape(BAND_COUNT, -1).T)
    return counts.T


@jit_kernel
def _add_to_bins(lightness: np.ndarray, a: np.ndarray, b: np.ndarray, bins: np.ndarray) -> None:
    # The epsilon keeps grays (ab = 0 up to rounding) in one bin. sRGB's ab is within ±108.
    shift, last_band = np.float32(AB_LIMIT + 1e-3), np.uint32(BAND_COUNT - 1)
    for i in range(len(a)):
        band = min(np.uint32(abs(lightness[i]) / np.float32(BAND_WIDTH)), last_band)
        bins[band, np.uint32(a[i] + shift), np.uint32(b[i] + shift)] += 1
