"""Converts any image file to the upright sRGB JPEG, without metadata, that a shard stores."""

import hashlib
import io
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from ct2.color.colorfulness import compute_colorfulness
from ct2.color.variation import compute_color_variation, compute_hue_spread
from ct2.data.jpeg_stripping import strip_metadata
from ct2.data.near_duplicates import THUMBNAIL_SIDE, compute_perceptual_hash
from ct2.images.read import Photo

# Constant, because the content hash, and therefore the split, must not depend on a setting.
DECODED_SIDE = 1024
_MAX_JPEG_SIDE = 65_500


class PreparedPhoto(NamedTuple):
    jpeg: bytes
    content: str  # pixel hash, independent of the file name and metadata
    perceptual_hash: str
    colorfulness: float
    color_variation: float
    hue_spread: float
    width: int
    height: int
    pages: int


def prepare_photo(data: bytes, max_side: int) -> PreparedPhoto:
    """Encodes the first page, composited over white, with a short side of at most `max_side`."""
    photo = Photo(data)
    page = next(photo.iter_pages(min_side=DECODED_SIDE))
    rgb = np.ascontiguousarray(page.to_rgb8())
    height, width = rgb.shape[:2]
    hasher = hashlib.sha256(f"{width}x{height}".encode())
    hasher.update(rgb.data)
    thumbnail = _create_thumbnail(rgb)
    scale = min(max_side / min(height, width), _MAX_JPEG_SIDE / max(height, width))
    if scale < 1:
        width, height = max(1, round(width * scale)), max(1, round(height * scale))
        rgb = cv2.resize(rgb, (width, height), interpolation=cv2.INTER_AREA)
    if scale < 1 or photo.format != "JPEG" or not page.verbatim:
        buffer = io.BytesIO()
        # No chroma subsampling, because chroma is the training target.
        Image.fromarray(rgb).save(buffer, "JPEG", quality=95, subsampling=0)
        data = buffer.getvalue()
    else:
        data = strip_metadata(data)
    hashes = hasher.hexdigest()[:32], compute_perceptual_hash(thumbnail).hex()
    variations = compute_color_variation(thumbnail), compute_hue_spread(thumbnail)
    color_scores = compute_colorfulness(rgb), *variations
    return PreparedPhoto(data, *hashes, *color_scores, width, height, photo.page_count)


def _create_thumbnail(rgb: np.ndarray) -> np.ndarray:
    """Subsamples before averaging, because INTER_AREA is fast only for integer factors."""
    side = 4 * THUMBNAIL_SIDE
    reduced = cv2.resize(rgb, (side, side), interpolation=cv2.INTER_LINEAR)
    return cv2.resize(reduced, (THUMBNAIL_SIDE, THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA)


def decode_jpeg(jpeg: bytes) -> np.ndarray:
    """Decodes a JPEG from `prepare_photo` to RGB [H, W, 3], ignoring orientation and profiles."""
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
    return np.asarray(cv2.imdecode(np.frombuffer(jpeg, np.uint8), flags))
