"""Caption augmentation: changes the hue of a named region, and the caption's color word.

The gray input is unchanged, so the model can only predict the color from the caption.
"""

from typing import NamedTuple

import cv2
import numpy as np

from ct2.captions.pairs import HUES, Caption
from ct2.color.lab import to_lab


class Hue(NamedTuple):
    ab: tuple[float, float]  # typical value for this color name
    span: tuple[float, float]  # hue angle range in degrees, counterclockwise
    least_chroma: float  # high where skin and wood have the same hue angle
    in_scenery: bool = False


NAMED_HUES = {
    "red": Hue((55, 33), (10, 46), 32),
    "orange": Hue((38, 55), (38, 72), 42),
    "yellow": Hue((-2, 66), (74, 108), 36),
    "green": Hue((-38, 28), (112, 200), 16, in_scenery=True),
    "blue": Hue((3, -40), (215, 298), 12, in_scenery=True),
    "purple": Hue((30, -32), (290, 338), 15),
    "pink": Hue((44, -2), (325, 22), 17),
}
_MIN_AREA, _MAX_AREA = 0.002, 0.6


def find_named_regions(rgb: np.ndarray, caption: Caption) -> dict[str, np.ndarray]:
    """Returns a soft mask [H, W] for each variable hue of `caption` that is visible in `rgb`."""
    words, regions = caption.text.split(), dict[str, np.ndarray]()
    if hues := sorted({words[index] for index in caption.find_variable_hues()}):
        _, a, b = np.moveaxis(to_lab(rgb), 2, 0)
        chroma, angle = cv2.cartToPolar(a, b, angleInDegrees=True)
        for hue in hues:
            mask = _compute_hue_mask(chroma, angle, NAMED_HUES[hue]) * (1 - sum(regions.values()))
            if _MIN_AREA < mask.mean() < _MAX_AREA:
                regions[hue] = mask
    return regions


def recolor_regions(
    rgb: np.ndarray, caption: Caption, regions: dict[str, np.ndarray], rng: np.random.Generator
) -> tuple[np.ndarray, Caption]:
    lab = np.ascontiguousarray(to_lab(rgb))
    chroma, replacements = np.hypot(lab[..., 1], lab[..., 2]), {}
    for old_hue, mask in regions.items():
        replacements[old_hue] = new_hue = HUES[rng.integers(len(HUES))]
        if new_hue != old_hue:
            strength = (chroma / np.average(chroma, weights=mask)).clip(0.6, 1.2)
            scale = strength * rng.uniform(0.6, 0.95)
            target = scale[..., None] * np.array(NAMED_HUES[new_hue].ab)
            lab[..., 1:] += mask[..., None] * (target - lab[..., 1:])
    recolored = (cv2.cvtColor(lab, cv2.COLOR_Lab2RGB) * 255 + 0.5).astype(np.uint8)
    text = " ".join(replacements.get(word, word) for word in caption.text.split())
    in_region = np.any(list(regions.values()), axis=0)
    return np.where(in_region[..., None], recolored, rgb), caption._replace(text=text)


def _compute_hue_mask(chroma: np.ndarray, angle: np.ndarray, hue: Hue) -> np.ndarray:
    """Returns a soft mask, from 0 to 1, of the foreground pixels that have `hue`."""
    min_angle, max_angle = hue.span
    in_range = (angle - min_angle) % 360 < (max_angle - min_angle) % 360
    mask = in_range * (4 * (chroma / hue.least_chroma - 0.8)).clip(0, 1)
    _, labels, stats, _ = cv2.connectedComponentsWithStats((mask > 0).astype(np.uint8))
    left, top, width, _, area = stats.T
    image_width = chroma.shape[1]
    at_edge = (top == 0) | (left == 0) | (left + width == image_width)
    # Exclude background (wide components at an edge: sky, water, grass) and small specks.
    is_background = hue.in_scenery & at_edge & (width > 0.5 * image_width)
    is_object = ~is_background & (area > chroma.size / 2000)
    return (mask * is_object[labels]).astype(np.float32)
