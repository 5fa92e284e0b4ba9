"""The 313 color tokens of section 3.2, and the luminance bands of section 3.3."""

from functools import cache

import numpy as np

# Zhang et al. 2016's ab grid: the first and last b for each a from -90 to 100. It is fixed,
# so that a model can be fine-tuned on new data.
_B_RANGES = [
    (50, 90), (20, 90), (0, 90), (-20, 90), (-30, 100), (-40, 100), (-50, 100), (-50, 100),
    (-60, 100), (-70, 100), (-80, 90), (-80, 90), (-90, 90), (-100, 90), (-100, 80), (-110, 80),
    (-110, 80), (-110, 70), (-110, 70), (-90, 0),
]  # fmt: skip

TOKEN_STEP = 10
AB_LIMIT = 110
GRID_SIZE = 2 * AB_LIMIT // TOKEN_STEP + 1
TOKEN_AB = np.array(
    [
        (-90 + TOKEN_STEP * column, b)
        for column, (first, last) in enumerate(_B_RANGES)
        for b in range(first, last + 1, TOKEN_STEP)
    ],
    np.float32,
)
TOKEN_COUNT = len(TOKEN_AB)
# Each token's index in the flattened GRID_SIZE × GRID_SIZE plane, a-major.
TOKEN_CELL = (((TOKEN_AB + AB_LIMIT) // TOKEN_STEP) @ np.array([GRID_SIZE, 1])).astype(np.int64)

BAND_COUNT = 4
BAND_WIDTH = 100 // BAND_COUNT


@cache
def find_nearest_tokens(step: int, count: int) -> np.ndarray:
    """Returns [n, n, count]: the tokens nearest to the center of each `step`-wide ab cell.

    Cell (i, j) starts at a = i × step − AB_LIMIT and b = j × step − AB_LIMIT.
    """
    centers = np.arange(-AB_LIMIT, AB_LIMIT, step, dtype=np.float32) + step / 2
    da, db = ((centers[:, None] - TOKEN_AB[:, axis]) ** 2 for axis in range(2))
    distance = da[:, None] + db[None]
    if count == 1:
        return distance.argmin(axis=-1, keepdims=True)
    return distance.argsort(axis=-1, kind="stable")[..., :count]
