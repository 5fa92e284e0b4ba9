"""Scores how well a model follows a caption: the accuracy of its OCCM, and the swap test."""

from collections.abc import Iterator
from itertools import combinations
from statistics import fmean

import numpy as np

from ct2.captions.pairs import Caption
from ct2.color.lab import to_lab
from ct2.data.recolor import NAMED_HUES
from ct2.inference.options import ColorizeOptions
from ct2.inference.pipeline import colorize_arrays, prepare_input
from ct2.inference.torch_predictor import TorchPredictor

_SWAP_HUES = ("red", "yellow", "green", "blue")
_FOLLOWED_DISTANCE, _CHANGED_DISTANCE = 20, 10  # in ab units
_MIN_FOLLOWED_AREA = 0.01


def compute_caption_scores(
    predictor: TorchPredictor, gray: np.ndarray, text: str
) -> Iterator[tuple[str, float]]:
    """Yields the scores that apply to this caption. The rule's pairs are the ground truth."""
    caption = Caption.from_text(text)
    if not (predictor.network.language and caption.pairs):
        return
    item = prepare_input(gray, ColorizeOptions.parse({"caption": text}), predictor.info)
    _, occms = predictor.compute_caption_attention(item)
    if len(occms):
        yield "occm_accuracy", fmean(occms[-1][:, c].argmax() == noun for noun, c in caption.pairs)
    for index in caption.find_variable_hues()[:1]:
        words = text.split()
        texts = [" ".join([*words[:index], hue, *words[index + 1 :]]) for hue in _SWAP_HUES]
        images = colorize_arrays([gray] * len(texts), texts, predictor)
        ab = {hue: to_lab(image)[..., 1:] for hue, image in zip(_SWAP_HUES, images, strict=True)}
        followed, changed = [], []
        for old, new in combinations(_SWAP_HUES, 2):
            direction = np.subtract(NAMED_HUES[new].ab, NAMED_HUES[old].ab)
            shift = ab[new] - ab[old]
            area = (shift @ direction / np.hypot(*direction) >= _FOLLOWED_DISTANCE).mean()
            followed.append(area >= _MIN_FOLLOWED_AREA)
            changed.append((np.linalg.norm(shift, axis=2) >= _CHANGED_DISTANCE).mean())
        yield "swap_followed", fmean(followed)
        yield "swap_area", fmean(changed)
