"""Converts the current frame of a Pillow image to a Page."""

import contextlib
from typing import Any

import numpy as np
from PIL import Image
from PIL.ExifTags import Base

from ct2.images import png
from ct2.images.exif import load_exif
from ct2.images.jpeg_segments import read_segments
from ct2.images.metadata import read_metadata, read_orientation
from ct2.images.normalize import build_page
from ct2.images.page import Page, Samples
from ct2.images.samples import find_white_level, scale_samples, split_alpha

MAX_SAMPLE_TAGS = (Base.MaxSampleValue, Base.SMaxSampleValue)


def convert_frame(image: Image.Image, stored: np.ndarray | None = None) -> Page:
    """`stored` replaces the samples of `image`, for the bit depths that Pillow would reduce."""
    # Pillow applies a TIFF's orientation on load, and libheif applies a HEIF's.
    is_tiff = image.format == "TIFF"
    applied = (
        read_orientation(image.getexif()) if is_tiff else image.info.get("original_orientation")
    )
    pixels, alpha = load_samples(image) if stored is None else split_alpha(stored)
    text = getattr(image, "text", {})  # this loads the PNG chunks that follow the pixels
    info = _collect_info(image)
    exif = Image.Exif()
    with contextlib.suppress(Exception):  # corrupt EXIF
        is_in_text = "exif" in info and "exif" not in image.info
        exif = load_exif(info["exif"]) if is_in_text else image.getexif()
    metadata = read_metadata(exif, info)
    metadata.text = png.filter_text(text)
    if image.format in ("JPEG", "MPO", "HEIF", "AVIF"):
        metadata.lossless = False
    is_upright = is_tiff or image.format == "HEIF"
    orientation = applied if is_upright else read_orientation(exif)
    samples = png.apply_gamma(pixels, info), alpha
    page = build_page(samples, info.get("icc_profile"), metadata, orientation, is_upright)
    page.verbatim = page.pixels is pixels
    return page


def load_samples(image: Image.Image) -> Samples:
    """Returns the gray, RGB or CMYK samples of `image`, and its alpha."""
    image.load()
    if image.mode[0] in "IF":
        tags, samples = getattr(image, "tag_v2", {}), np.asarray(image)
        declared = np.hstack([tags.get(tag, 0) for tag in MAX_SAMPLE_TAGS])
        bits = tags.get(Base.BitsPerSample, [16])[0]
        return scale_samples(samples, find_white_level(samples, bits, declared)), None
    if image.mode == "CMYK":
        return np.asarray(image), None
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    mode += "A" if image.has_transparency_data else ""
    return split_alpha(np.asarray(image if image.mode == mode else image.convert(mode)))


def _collect_info(image: Image.Image) -> dict[Any, Any]:
    info: dict[Any, Any] = {"iptc": image.info.get("photoshop", {}).get(0x0404)}
    info |= png.read_text_profiles(image.info) | image.info
    if image.format in ("JPEG", "MPO"):
        info |= read_segments(getattr(image, "applist", []))
    if image.format == "TIFF" or (image.format in ("JPEG", "MPO") and not info.get("jfif_unit")):
        info.pop("dpi", None)  # Pillow reports a default when the file has none
    return info
