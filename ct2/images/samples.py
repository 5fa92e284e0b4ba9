"""Scales stored samples to the full range of uint8 or uint16."""

from collections.abc import Iterable

import numpy as np

from ct2.images.page import Samples

_STRIP_SAMPLES = 1 << 20
_OUTLIER_PERCENT = 1
# Float samples have no standard white level. These are the usual ones, by the highest peak of each.
_FLOAT_WHITE_LEVELS = {4: 1, 2 * 255: 255, 2 * 65535: 65535}


def split_alpha(samples: np.ndarray) -> Samples:
    """Splits gray or RGB samples, which may have one more channel for alpha."""
    if samples.ndim == 2 or samples.shape[2] == 3:
        return samples, None
    color = samples[..., 0] if samples.shape[2] <= 2 else samples[..., :3]
    return color, None if samples.shape[2] == 1 else samples[..., -1].copy()


def scale_samples(samples: np.ndarray, white_level: float, black_level: float = 0) -> np.ndarray:
    """Maps the two levels to the full range, and clips. Only uint8 `samples` give uint8."""
    dtype, max_level = (np.uint8, 255) if samples.dtype == np.uint8 else (np.uint16, 65535)
    if samples.dtype == dtype and (black_level, white_level) == (0, max_level):
        return samples
    scaled, gain = np.empty(samples.shape, dtype), max_level / (white_level - black_level)
    strip_rows = max(1, _STRIP_SAMPLES // samples[0].size)
    for row in range(0, len(samples), strip_rows):
        strip = samples[row : row + strip_rows].astype(np.float64).clip(black_level, white_level)
        scaled[row : row + strip_rows] = np.nan_to_num((strip - black_level) * gain + 0.5)
    return scaled


def find_white_level(samples: np.ndarray, bits: int, declared: Iterable[float] = ()) -> float:
    """Returns the sample value of white. `declared` are the maxima that the file's tags state.

    Only a maximum that is the limit of a bit depth counts. TIFF lets any other be the brightest
    sample, and scaling by that would stretch a dark scan.
    """
    levels = [level for level in declared if _is_depth_limit(level)]
    is_ordinary = samples.dtype.kind == "u" and bits < 32
    if is_ordinary and not levels:
        return 2**bits - 1
    peak = _estimate_peak(samples)
    if levels and peak <= 1.25 * max(levels):  # otherwise the samples contradict the tag
        return max(levels)
    if is_ordinary:
        return 2**bits - 1
    usual = _FLOAT_WHITE_LEVELS if samples.dtype.kind == "f" else {65535: 65535}
    return next((level for limit, level in usual.items() if peak <= limit), 2**32 - 1)


def convert_gamma(pixels: np.ndarray, exponent: float) -> np.ndarray:
    """Converts `pixels`, whose linear intensity is their value to the `exponent`, to sRGB."""
    max_level = np.iinfo(pixels.dtype).max
    linear = np.linspace(0, 1, max_level + 1) ** exponent
    srgb = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return np.rint(srgb * max_level).astype(pixels.dtype)[pixels]


def _is_depth_limit(level: float) -> bool:
    return any(level in (2**bits - 1, 2**bits) for bits in range(8, 33))


def _estimate_peak(samples: np.ndarray) -> float:
    """Returns the maximum without outliers, from at most 1,000 × 1,000 pixels."""
    height, width = samples.shape[:2]
    subset = samples[:: height // 1000 + 1, :: width // 1000 + 1].astype(np.float64)
    values = subset[np.isfinite(subset) & (subset > 0)]
    return (
        float(np.percentile(values, 100 - _OUTLIER_PERCENT, method="lower")) if values.size else 0
    )
