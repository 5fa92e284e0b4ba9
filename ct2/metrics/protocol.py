"""The part of a photo that is scored."""

import numpy as np
from PIL import Image

VAL5K_PHOTOS, VAL5K_SIZE = 5_000, 256
_PRINT_SIDE = 640


def crop_center(rgb: np.ndarray, size: int) -> np.ndarray:
    """Resizes the central square with an antialiased bilinear filter, as the authors' loader does."""
    height, width = rgb.shape[:2]
    side = min(height, width)
    top, left = round((height - side) / 2), round((width - side) / 2)
    square = Image.fromarray(rgb[top : top + side, left : left + side])
    return np.asarray(square.resize((size, size), Image.Resampling.BILINEAR))


def reduce_print(rgb: np.ndarray) -> np.ndarray:
    """Keeps the whole print. Its size is limited, so that damage is comparable between scans."""
    image = Image.fromarray(rgb)
    image.thumbnail((_PRINT_SIDE, _PRINT_SIDE))
    return np.asarray(image)
