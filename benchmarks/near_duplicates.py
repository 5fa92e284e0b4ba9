"""Measures the near-duplicate search: `python -m benchmarks.near_duplicates DIRECTORY [COUNT]`.

It prints the recall on altered copies of COUNT photos, the groups among all of the directory's
photos, and the time and recall of the search among 1.3 million random hashes.
"""

import io
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from ct2.data.near_duplicates import HASH_BYTES, MAX_DISTANCE, group_hashes
from ct2.data.prepare import prepare_photo

_HASH_COUNT, _PAIR_COUNT = 1_300_000, 2000
# Each alteration, with the JPEG quality of its copy.
_ALTERATIONS: dict[str, tuple[Callable[[Image.Image], Image.Image], int]] = {
    "re-saved at quality 75": (lambda image: image, 75),
    "re-saved at quality 30": (lambda image: image, 30),
    "half the size": (lambda image: ImageOps.scale(image, 0.5), 75),
    "128 px at quality 60": (lambda image: ImageOps.cover(image, (128, 128)), 60),
    "gray": (lambda image: image.convert("L"), 75),
    "20% brighter": (lambda image: ImageEnhance.Brightness(image).enhance(1.2), 75),
    "1% cropped": (lambda i: i.crop((i.width // 100, i.height // 100, *i.size)), 75),
    "3% cropped": (lambda i: i.crop((i.width * 3 // 100, i.height * 3 // 100, *i.size)), 75),
}


def hash_photo(data: bytes) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(prepare_photo(data, 1024).perceptual_hash), np.uint8)


def measure_recall(paths: list[Path]) -> None:
    originals = [hash_photo(path.read_bytes()) for path in paths]
    for name, (alter_image, quality) in _ALTERATIONS.items():
        copies = []
        for path in paths:
            image, buffer = ImageOps.exif_transpose(Image.open(path)).convert("RGB"), io.BytesIO()
            alter_image(image).save(buffer, "JPEG", quality=quality)
            copies.append(hash_photo(buffer.getvalue()))
        original_labels, labels = group_hashes(np.stack(originals + copies)).reshape(2, -1)
        print(f"{name}: {np.mean(original_labels == labels):.1%} of {len(paths):,} matched")


def print_groups(paths: list[Path]) -> None:
    labels = group_hashes(np.stack([hash_photo(path.read_bytes()) for path in paths]))
    matches = np.flatnonzero(labels != np.arange(len(paths)))
    print(f"{len(matches):,} of {len(paths):,} photos match an earlier one")
    for index in matches:
        print(paths[labels[index]], paths[index])


def measure_search() -> None:
    rng = np.random.default_rng(0)
    hashes = rng.integers(0, 256, (_HASH_COUNT, HASH_BYTES), np.uint8)
    distances = np.repeat([16, 24, MAX_DISTANCE], _PAIR_COUNT)
    flips = rng.permuted(np.arange(8 * HASH_BYTES) < distances[:, None], axis=1)
    hashes[-len(flips) :] = hashes[: len(flips)] ^ np.packbits(flips, axis=1)
    start_time, labels = time.process_time(), group_hashes(hashes)
    print(f"{_HASH_COUNT:,} hashes: {time.process_time() - start_time:.1f} CPU seconds")
    is_matched = labels[-len(flips) :] == labels[: len(flips)]
    for distance in np.unique(distances):
        print(f"{distance} bits apart: {is_matched[distances == distance].mean():.1%} matched")


if __name__ == "__main__":
    photos = sorted(Path(sys.argv[1]).rglob("*.jp*g", case_sensitive=False))
    measure_recall(photos[: int(sys.argv[2]) if sys.argv[2:] else 500])
    print_groups(photos)
    measure_search()
