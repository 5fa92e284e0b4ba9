"""Tells a photo with real colors from a gray, toned or stained print."""

import cv2
import numpy as np

from ct2.color.lab import to_lab
from ct2.images.page import Page

_SIDE = 34  # of the thumbnail; averaging removes grain and chroma noise
_MARGIN = 0.15  # cropped from each edge, where a print has its mount, stamps and worst stains
_STAIN_HUE = np.deg2rad(78)  # yellow-brown, in the ab plane
# Rows: the stain axis, which counts a quarter, and the axis across it.
_WEIGHTED_AXES = np.array(
    [[np.cos(_STAIN_HUE) / 4, np.sin(_STAIN_HUE) / 4], [-np.sin(_STAIN_HUE), np.cos(_STAIN_HUE)]]
)
_MAX_PRINT_RESIDUAL, _MAX_UNUSUAL_TONE_RESIDUAL = 2.2, 1.0
_MAX_USUAL_CHROMA, _MIN_USUAL_B = 38, -10


def has_real_colors(page: Page) -> bool:
    """A toned print's ab is a function of L*, so this measures what a cubic in L* leaves over."""
    if page.pixels.ndim == 2:
        return False
    alpha = None if page.alpha is None else _reduce_center(page.alpha)
    lab = to_lab(Page(_reduce_center(page.pixels), alpha).to_rgb8()).reshape(-1, 3)
    powers, ab = np.vander(lab[:, 0].astype(float) / 50 - 1, 4), lab[:, 1:]
    residuals = (ab - powers @ np.linalg.lstsq(powers, ab)[0]) @ _WEIGHTED_AXES.T
    # A saturated or blue scene, such as a sky, is a print only if its tone is very even.
    is_unusual = (np.hypot(*ab.T) > _MAX_USUAL_CHROMA) | (ab[:, 1] < _MIN_USUAL_B)
    limit = _MAX_UNUSUAL_TONE_RESIDUAL if is_unusual.mean() > 0.03 else _MAX_PRINT_RESIDUAL
    return bool(np.square(residuals).sum(axis=1).mean() > limit**2)


def _reduce_center(samples: np.ndarray) -> np.ndarray:
    """Reads at most about 8 × 8 samples per thumbnail pixel, so a large scan costs no more."""
    rows, columns = (
        slice(margin := int(length * _MARGIN), length - margin, max(1, length // (6 * _SIDE)))
        for length in samples.shape[:2]
    )
    center = np.ascontiguousarray(samples[rows, columns])
    return cv2.resize(center, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
