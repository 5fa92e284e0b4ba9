"""Scores how far damage to a print moves its colors. It needs no ground truth."""

from collections.abc import Iterator
from statistics import fmean

import cv2
import numpy as np

from ct2.color.variation import reduce_to_lab
from ct2.inference.pipeline import Predictor, colorize_arrays

_MIN_CHROMA = 1.0  # keeps the ratio finite for a gray result


def compute_damage_shift(
    predictor: Predictor, gray: np.ndarray, caption: str, colorized: np.ndarray
) -> float:
    """Returns the mean change of ab under four kinds of damage, over `colorized`'s mean chroma."""
    damaged, ab = list(_iter_damaged_copies(gray)), reduce_to_lab(colorized)[..., 1:]
    images = colorize_arrays(damaged, [caption] * len(damaged), predictor)
    shift = fmean(
        np.linalg.norm(reduce_to_lab(image)[..., 1:] - ab, axis=2).mean() for image in images
    )
    return shift / max(_MIN_CHROMA, float(np.linalg.norm(ab, axis=2).mean()))


def _iter_damaged_copies(gray: np.ndarray) -> Iterator[np.ndarray]:
    """Yields uint8 `gray` at JPEG quality 15, with a ripple, with a median filter, and faded."""
    jpeg = cv2.imencode(".jpg", gray, [cv2.IMWRITE_JPEG_QUALITY, 15])[1]
    yield cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE)
    ripple = 8 * np.sin(0.7 * np.indices(gray.shape).sum(axis=0))
    yield (gray + ripple).clip(0, 255).astype(np.uint8)
    yield cv2.medianBlur(gray, 5)
    yield cv2.convertScaleAbs(gray, alpha=0.6, beta=60)
