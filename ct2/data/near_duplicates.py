"""Groups the re-saved, resized and recompressed copies of a photo by a perceptual hash."""

import cv2
import numpy as np

from ct2.color.lab import jit_kernel, to_gray

THUMBNAIL_SIDE = 64
HASH_BYTES = 32
MAX_DISTANCE = 32  # in bits
_FREQUENCY_COUNT = 16
_MIN_COEFFICIENT = 0.01  # above rounding error, so that a flat image has no random bits
_PASS_COUNT = 32
_WINDOW_SIZE = 32


def compute_perceptual_hash(thumbnail: np.ndarray) -> bytes:
    """Returns the signs of the 16 × 16 lowest DCT coefficients of uint8 RGB [64, 64, 3], in gray.

    Manifests store the result, so it must not change.
    """
    coefficients = cv2.dct(to_gray(thumbnail).astype(np.float32))
    signs = coefficients[:_FREQUENCY_COUNT, :_FREQUENCY_COUNT] > _MIN_COEFFICIENT
    return np.packbits(signs).tobytes()


def group_hashes(hashes: np.ndarray) -> np.ndarray:
    """Labels each of the uint8 `hashes` [N, 32] with the smallest index in its group.

    A group is connected by Hamming distances of at most MAX_DISTANCE. Each pass sorts the hashes by
    another subset of their bytes, and compares each only with the next _WINDOW_SIZE, so the time is
    O(N log N) however many are similar.
    """
    words, parents = np.array(hashes, order="C").view(np.uint64), np.arange(len(hashes))
    generator, indices = np.random.default_rng(0), np.arange(len(hashes), dtype=np.uint64)
    for _ in range(_PASS_COUNT):
        keys = words.view(np.uint8).take(generator.permutation(HASH_BYTES)[:4], axis=1).view("<u4")
        # With the index in the low bits, ties are ordered as by a stable argsort, but faster.
        order = np.sort(keys[:, 0].astype(np.uint64) << 32 | indices).astype(np.uint32)
        _merge_neighbors(words.take(order, axis=0), order, parents)
    while not np.array_equal(parents, ancestors := parents[parents]):
        parents = ancestors
    return parents


@jit_kernel
def _merge_neighbors(words: np.ndarray, order: np.ndarray, parents: np.ndarray) -> None:
    """Updates the union-find forest `parents`. `words` [N, 4] are the hashes at `order`."""
    for i in range(len(order)):
        for j in range(i + 1, min(i + 1 + _WINDOW_SIZE, len(order))):
            distance = 0
            for k in range(HASH_BYTES // 8):
                distance += _count_bits(words[i, k] ^ words[j, k])
            if distance <= MAX_DISTANCE:
                first, second = _find_root(parents, order[i]), _find_root(parents, order[j])
                parents[max(first, second)] = min(first, second)


@jit_kernel
def _find_root(parents: np.ndarray, index: int) -> int:
    while parents[index] != index:
        parents[index] = parents[parents[index]]
        index = parents[index]
    return index


@jit_kernel
def _count_bits(word: np.uint64) -> int:
    count = 0
    while word:  # LLVM compiles this loop to one instruction
        word &= word - np.uint64(1)
        count += 1
    return count
