"""Scores an 8-bit image [H, W, 3] against its original."""

import math

import cv2
import numpy as np

PSNR_CAP = 50.0  # the gray input matches a gray original exactly
_WINDOW_SIZE = 7


def compute_psnr(image: np.ndarray, original: np.ndarray) -> float:
    error = cv2.norm(image, original, cv2.NORM_L2SQR) / image.size
    return min(PSNR_CAP, 10 * math.log10(255**2 / error)) if error else PSNR_CAP


def compute_ssim(image: np.ndarray, original: np.ndarray) -> float:
    """Uses a uniform 7 × 7 window and sample covariances per RGB channel, as scikit-image does."""
    border = _WINDOW_SIZE // 2

    def average_windows(values: np.ndarray) -> np.ndarray:
        return cv2.blur(values, (_WINDOW_SIZE, _WINDOW_SIZE))[border:-border, border:-border]

    x, y = (pixels.astype(np.float32) - 128 for pixels in (image, original))  # for precision
    mx, my = average_windows(x), average_windows(y)
    correction = _WINDOW_SIZE**2 / (_WINDOW_SIZE**2 - 1)
    variances = correction * (average_windows(x * x + y * y) - mx * mx - my * my)
    covariance = correction * (average_windows(x * y) - mx * my)
    mx, my, c1, c2 = mx + 128, my + 128, (0.01 * 255) ** 2, (0.03 * 255) ** 2
    numerator = (2 * mx * my + c1) * (2 * covariance + c2)
    ssim_map = numerator / ((mx * mx + my * my + c1) * (variances + c2))
    return float(ssim_map.mean(dtype=np.float64))
