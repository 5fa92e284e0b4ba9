"""Samples batches from only the step and the seed, so training resumes on any worker count."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa

from ct2.captions.pairs import Caption
from ct2.captions.splice import splice_phrase
from ct2.captions.words import DEFAULT_CAPTION, MAX_WORDS
from ct2.color.working import compute_working_size
from ct2.data.augment import sample_view
from ct2.data.captioned import unpack_captions
from ct2.data.prepare import decode_jpeg
from ct2.data.recolor import find_named_regions, recolor_regions
from ct2.data.shards import Span, read_spans
from ct2.storage import Location

_CAPTIONED_MIN_AREA = 0.85  # a smaller crop could exclude the captioned objects
_CAPTION_DROPOUT = 0.01


@dataclass(frozen=True)
class Sampler:
    workdir: Location
    photos: pa.Table  # content, captions, and the fields of a span; sorted by content
    seed: int
    batch_size: int
    size: int
    pixels: int
    min_area: float
    aging: float
    views: int | None
    captioned: bool = False
    recolor: float = 0
    splice: float = 0
    focus: float = 0
    damage: float = 0
    max_aspect: float = 1
    patch_size: int = 1

    def get_positions(self, step: int, rank: int, world_size: int) -> range:
        """Returns the positions for `rank` at `step`, in the concatenation of shuffled epochs."""
        start = step * self.batch_size
        return range(start + rank, start + self.batch_size, world_size)

    def get_photo_index(self, position: int) -> int:
        epoch, offset = divmod(position, len(self.photos))
        return int(_get_permutation(self.seed, epoch, len(self.photos))[offset])

    def get_shape(self, step: int) -> tuple[int, int]:
        """Returns the crops' height and width: a square, or `max_aspect` in either orientation."""
        aspect = self.max_aspect ** int(np.random.default_rng([self.seed, step]).integers(-1, 2))
        return compute_working_size(1000, round(1000 * aspect), self.size, self.patch_size)

    def load_batch(self, positions: Sequence[int]) -> dict[str, np.ndarray]:
        """`positions` belong to one step."""
        shape = self.get_shape(positions[0] // self.batch_size)
        indices = [self.get_photo_index(position) for position in positions]
        rows = self.photos.take(indices).to_pylist()
        spans = [Span(*(row[key] for key in Span._fields)) for row in rows]
        jpegs = read_spans(self.workdir, spans)
        rgb = np.empty((len(rows), *shape, 3), np.uint8)
        gray = np.empty(rgb.shape[:3], np.uint8)
        points = np.empty((len(rows), self.pixels, 2), np.float32)
        labels, flip = [], not self.captioned
        area = max(self.min_area, _CAPTIONED_MIN_AREA) if self.captioned else self.min_area
        for index, (position, row, jpeg) in enumerate(zip(positions, rows, jpegs, strict=True)):
            epoch = position // len(self.photos)
            view = epoch % self.views if self.views else epoch
            rng = np.random.default_rng([self.seed, int(row["content"][:15], 16), view])
            photo = decode_jpeg(jpeg)
            rgb[index], gray[index] = sample_view(
                photo, shape, area, self.aging, rng, flip, self.damage
            )
            rng = np.random.default_rng([self.seed, position])
            points[index] = rng.random((self.pixels, 2), np.float32)
            if self.captioned:
                captions = unpack_captions(row["captions"])
                labels.append(self._sample_caption(captions, rgb[index], points[index], rng))
        batch = {"rgb": rgb, "gray": gray, "pixel_positions": points}
        return batch | _collate_captions(labels) if self.captioned else batch

    def _sample_caption(
        self, captions: list[Caption], rgb: np.ndarray, points: np.ndarray, rng: np.random.Generator
    ) -> tuple[Caption, np.ndarray]:
        """Returns a caption and each point's noun index, or -1. Modifies `rgb` and `points`."""
        caption, nouns = _choose_caption(captions, rng), np.full(self.pixels, -1)
        if rng.random() < self.splice:
            caption = splice_phrase(captions, caption, rng)
        if regions := find_named_regions(rgb, caption):
            words, hues = caption.text.split(), caption.find_variable_hues()
            objects = [(o, words[c]) for o, c in caption.pairs if c in hues and words[c] in regions]
            count = int(self.focus * self.pixels / len(objects))
            for index, (noun, hue) in enumerate(objects):
                pixels = rng.choice(np.argwhere(regions[hue] > regions[hue].max() / 2), count)
                span = slice(index * count, (index + 1) * count)
                points[span], nouns[span] = (pixels + 0.5) / rgb.shape[:2], noun
            if rng.random() < self.recolor:
                rgb[:], caption = recolor_regions(rgb, caption, regions, rng)
        return caption, nouns


def _choose_caption(captions: list[Caption], rng: np.random.Generator) -> Caption:
    """Samples a caption, weighted toward those with object-color pairs."""
    if rng.random() < _CAPTION_DROPOUT:
        return Caption.from_text(DEFAULT_CAPTION)
    weights = np.array([1 + 10 * len(c.pairs) + 30 * len(c.find_variable_hues()) for c in captions])
    return captions[rng.choice(len(captions), p=weights / weights.sum())]


def _collate_captions(labels: list[tuple[Caption, np.ndarray]]) -> dict[str, np.ndarray]:
    captions, nouns = zip(*labels, strict=True)
    pairs = np.zeros((len(captions), MAX_WORDS, MAX_WORDS), np.uint8)
    for matrix, caption in zip(pairs, captions, strict=True):
        for noun, color in caption.pairs:
            matrix[noun, color] = 1
    texts = np.array([caption.text for caption in captions], object)
    return {"caption": texts, "pairs": pairs, "noun_indices": np.stack(nouns)}


@lru_cache(maxsize=2)
def _get_permutation(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, count]).permutation(count)
