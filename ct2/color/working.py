"""Resizes a photo to the network's working resolution."""

import math

import cv2
import numpy as np

from ct2.color.srgb import get_lightness_table

_MAX_ASPECT = 4  # above this aspect ratio, the area grows so that the short side does not shrink
_MAX_AREA_FACTOR = 4


def compute_working_size(height: int, width: int, size: int, patch: int) -> tuple[int, int]:
    """Returns multiples of `patch` with the photo's aspect ratio and an area of about `size`²."""
    aspect = max(height, width) / min(height, width)
    area = (size / patch) ** 2 * min(max(aspect / _MAX_ASPECT, 1), _MAX_AREA_FACTOR)
    short = max(1, round(math.sqrt(area / aspect)))
    long = min(round(short * aspect), round(1.25 * area / short))
    return (short * patch, long * patch) if height <= width else (long * patch, short * patch)


def resize_lightness(gray: np.ndarray, size: int, patch: int) -> np.ndarray:
    """Returns float32 L* [h, w] of `gray` at the working size."""
    height, width = compute_working_size(gray.shape[0], gray.shape[1], size, patch)
    # Halving is several times faster than a fractional area resize. It requires even sizes, so
    # that the image stays centered.
    while all(n >= 4 * m and n % 2 == 0 for n, m in zip(gray.shape, (height, width), strict=True)):
        gray = cv2.resize(gray, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    is_downscale = gray.shape[0] > height and gray.shape[1] > width
    interpolation = cv2.INTER_AREA if is_downscale else cv2.INTER_LINEAR
    resized = cv2.resize(gray, (width, height), interpolation=interpolation)
    return get_lightness_table(gray.dtype)[resized]
