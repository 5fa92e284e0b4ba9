"""The eight EXIF orientations, applied to arrays and to coordinates."""

from typing import NamedTuple

import numpy as np

from ct2.images.page import Samples


class Transform(NamedTuple):
    """An optional transposition, and then a reversal of each axis whose step is -1."""

    is_transposed: bool
    row_step: int
    column_step: int


ORIENTATIONS = {
    1: Transform(False, 1, 1), 2: Transform(False, 1, -1), 3: Transform(False, -1, -1),
    4: Transform(False, -1, 1), 5: Transform(True, 1, 1), 6: Transform(True, 1, -1),
    7: Transform(True, -1, -1), 8: Transform(True, -1, 1),
}  # fmt: skip


def orient_samples(samples: Samples, orientation: int) -> Samples:
    is_transposed, row_step, column_step = ORIENTATIONS[orientation]

    def orient_array(array: np.ndarray) -> np.ndarray:
        return array.swapaxes(0, int(is_transposed))[::row_step, ::column_step]

    pixels, alpha = samples
    return orient_array(pixels), None if alpha is None else orient_array(alpha)


def orient_box(
    x: float, y: float, width: float, height: float, orientation: int
) -> tuple[float, float, float, float]:
    """Transforms a box with the center (`x`, `y`). Coordinates are from 0 to 1."""
    is_transposed, row_step, column_step = ORIENTATIONS[orientation]
    if is_transposed:
        x, y, width, height = y, x, height, width
    return x if column_step == 1 else 1 - x, y if row_step == 1 else 1 - y, width, height
