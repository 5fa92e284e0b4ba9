"""Measures how far an image's colors are from those of a gray or toned print."""

import cv2
import numpy as np

from ct2.color.lab import to_lab

_SIDE = 64
TONED_VARIATION = 4.0  # below it, an image looks gray or toned


def reduce_to_lab(rgb: np.ndarray) -> np.ndarray:
    """Returns Lab [64, 64, 3], in which grain and compression noise have averaged out."""
    return to_lab(cv2.resize(rgb, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA))


def compute_color_variation(rgb: np.ndarray) -> float:
    """Returns the RMS of the ab that a cubic in L* does not explain, for uint8 RGB [H, W, 3].

    In a toned print, ab is a function of L*, so the result is near 0 however strong the tone is.
    """
    lab = reduce_to_lab(rgb).reshape(-1, 3).T.astype(np.float64)
    x, ab = lab[0] / 50 - 1, lab[1:]
    powers = np.stack([np.ones_like(x), x, x * x, x * x * x])
    # The 4 × 4 normal equations are three times faster than a fit to all pixels.
    coefficients = np.linalg.lstsq(powers @ powers.T, powers @ ab.T)[0]
    return float(np.sqrt(np.square(ab - coefficients.T @ powers).sum() / len(x)))


def compute_hue_spread(rgb: np.ndarray) -> float:
    """Returns the angular deviation of the hues in degrees, from 0 to 81, weighted by chroma.

    It is near 0 for a photo with one hue, such as one under colored light, even if its chroma varies.
    """
    ab = reduce_to_lab(rgb).reshape(-1, 3)[:, 1:].astype(np.float64)
    resultant = (np.linalg.norm(ab.mean(axis=0)) + 1e-3) / (
        np.linalg.norm(ab, axis=1).mean() + 1e-3
    )
    return float(np.degrees(np.sqrt(2 * max(0, 1 - resultant))))
