"""Training augmentation: a random crop and flip, and the gray input derived from them."""

import math

import cv2
import numpy as np

from ct2.color.lab import to_gray
from ct2.data.damage import simulate_old_print


def sample_view(
    rgb: np.ndarray,
    shape: tuple[int, int],
    min_area: float,
    aging: float,
    rng: np.random.Generator,
    flip: bool = True,
    damage: float = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns uint8 RGB [*shape, 3] and its gray. `aging` and `damage` are probabilities."""
    crop = _sample_crop(rgb, min_area, shape[1] / shape[0], rng)
    is_downscale = crop.shape[0] > shape[0] and crop.shape[1] > shape[1]
    interpolation = cv2.INTER_AREA if is_downscale else cv2.INTER_LINEAR
    view = cv2.resize(crop, shape[::-1], interpolation=interpolation)
    if rng.random() < 0.5 and flip:
        view = cv2.flip(view, 1)
    if damage and rng.random() < damage:
        return view, simulate_old_print(view, rng)
    return view, _simulate_aging(view, rng) if rng.random() < aging else to_gray(view)


def _sample_crop(
    rgb: np.ndarray, min_area: float, view_aspect: float, rng: np.random.Generator
) -> np.ndarray:
    """Crops a random fraction, at least `min_area`, at 3/4 to 4/3 of `view_aspect`."""
    height, width = rgb.shape[:2]
    for _ in range(10):
        area = height * width * rng.uniform(min_area, 1)
        aspect = view_aspect * math.exp(rng.uniform(-1, 1) * math.log(4 / 3))
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            break
    else:
        rows = max(1, min(height, int(width * 4 / view_aspect // 3)))
        columns = max(1, min(width, int(height * 4 * view_aspect // 3)))
    top, left = rng.integers(height - rows + 1), rng.integers(width - columns + 1)
    return rgb[top : top + rows, left : left + columns]


def _simulate_aging(rgb: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Converts to gray like an old print: random channel weights, blur, low contrast and grain."""
    # Early film is more sensitive to blue, and less to green, than L*.
    weights = rng.dirichlet([2.5, 4.0, 2.5]).astype(np.float32)
    gray = rgb.astype(np.float32) @ (weights / 255)
    gray = cv2.GaussianBlur(gray, (5, 5), rng.uniform(0.1, 0.9))
    black, white = rng.uniform(-0.04, 0.15), rng.uniform(0.85, 1.05)
    gray = black + (white - black) * gray ** math.exp(rng.uniform(-0.25, 0.25))
    gray += rng.standard_normal(gray.shape, np.float32) * rng.uniform(0, 0.025)
    return (gray.clip(0, 1) * 255 + 0.5).astype(np.uint8)
