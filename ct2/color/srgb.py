"""Constants and transfer curve lookup tables for sRGB and CIE Lab (D65, 2° observer)."""

from functools import cache

import numpy as np

# scikit-image's matrix, which published scores are computed with.
_XYZ_FROM_RGB = np.array(
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
)
# Rows are divided by the white point, so that a neutral pixel has a = b = 0 exactly.
_NORMALIZED_MATRIX = _XYZ_FROM_RGB / _XYZ_FROM_RGB.sum(axis=1, keepdims=True)
XYZ_FROM_RGB = _NORMALIZED_MATRIX.astype(np.float32)
RGB_FROM_XYZ = np.linalg.inv(_NORMALIZED_MATRIX).astype(np.float32)

# Below KNEE³, Lab's cube root is replaced by SLOPE * t + OFFSET.
KNEE = 6 / 29
SLOPE = 1 / (3 * KNEE**2)
OFFSET = 4 / 29


@cache
def get_linear_table(dtype: np.dtype) -> np.ndarray:
    """Returns the linear intensity of each sRGB level of the unsigned integer `dtype`."""
    value = np.linspace(0, 1, np.iinfo(dtype).max + 1)
    linear = np.where(value > 0.04045, ((value + 0.055) / 1.055) ** 2.4, value / 12.92)
    return linear.astype(np.float32)


@cache
def get_level_table(dtype: np.dtype) -> np.ndarray:
    """Returns the inverse of `get_linear_table`, indexed by the square root of linear intensity.

    The root spaces the entries evenly, so with 8 entries per level every gray round-trips exactly.
    """
    max_level = np.iinfo(dtype).max
    linear = np.linspace(0, 1, 8 * (max_level + 1)) ** 2
    value = np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, linear * 12.92)
    return np.rint(value * max_level).astype(dtype)


@cache
def get_lightness_table(dtype: np.dtype) -> np.ndarray:
    """Returns L*, from 0 to 100, for each gray level of `dtype`."""
    y = get_linear_table(dtype).astype(np.float64)
    return (116 * np.where(y > KNEE**3, np.cbrt(y), y * SLOPE + OFFSET) - 16).astype(np.float32)
