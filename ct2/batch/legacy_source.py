"""Identifies the source of an output whose version 1 receipt does not record it."""

import cv2
import numpy as np

from ct2.color.lab import to_gray
from ct2.errors import PhotoError
from ct2.images.read import Photo

_SIDE = 64
_MAX_DIFFERENCE = 6  # in gray levels; it allows for lossy encoding


def is_result_of(output: bytes, source: bytes) -> bool:
    """Colorizing keeps the size and the luminance, so an output has those of its source."""
    try:
        result, original = (
            to_gray(next(Photo(d).iter_pages()).to_rgb8()) for d in (output, source)
        )
    except PhotoError:
        return False
    height, width = original.shape
    if result.shape not in ((height, width), (height, 2 * width)):  # doubled by `compare`
        return False
    first, second = (
        cv2.resize(gray[:, :width], (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
        for gray in (result, original)
    )
    return bool(np.max(cv2.absdiff(first, second)) <= _MAX_DIFFERENCE)
