"""Supported file formats, their suffixes and size limits."""

import math
from pathlib import PurePosixPath

from ct2.errors import PhotoError, UsageError

MAX_PAGE_PIXELS = 300_000_000
MAX_FILE_PIXELS = 2_000_000_000
MAX_PAGES = 2_000
MAX_FILE_BYTES = 4 << 30
PAGE_LIMIT_MESSAGE = f"the limit is {MAX_PAGE_PIXELS // 10**6} megapixels"

# Suffixes by format name, which is Pillow's where it has one. The first is the default for output files.
SUFFIXES = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    "PNG": (".png", ".apng"),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "HEIF": (".heic", ".heif", ".hif"),
    "AVIF": (".avif",),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
    "JPEG2000": (".jp2", ".jpf", ".jpx"),
    "J2K": (".j2k", ".j2c", ".jpc"),  # a JPEG 2000 codestream without a container
    "JPEGXL": (".jxl",),
}
FORMAT_OF_SUFFIX = {suffix: name for name, suffixes in SUFFIXES.items() for suffix in suffixes}


def get_format(name: str) -> str | None:
    """Returns the format for the suffix of `name`. Decoding detects it from the content instead."""
    return FORMAT_OF_SUFFIX.get(PurePosixPath(name).suffix.lower())


def parse_format_suffix(format: str) -> str:
    """Converts a user's `format`, such as `png`, `.PNG` or `jpeg`, to a file suffix."""
    suffix = "." + format.lower().lstrip(".")
    if suffix not in FORMAT_OF_SUFFIX:
        choices = ", ".join(suffixes[0][1:] for suffixes in SUFFIXES.values())
        raise UsageError(f"unknown format {format!r}; choose from {choices}")
    return suffix


def check_limits(sizes: list[tuple[int, int]]) -> None:
    """Raises PhotoError if a file whose pages have these (width, height) must not be decoded."""
    if not sizes or not all(width and height for width, height in sizes):
        raise PhotoError("the file holds no picture; it may be cut short")
    if len(sizes) > MAX_PAGES:
        raise PhotoError(f"too many pages: the limit is {MAX_PAGES:,}")
    width, height = max(sizes, key=math.prod)
    if width * height > MAX_PAGE_PIXELS:
        raise PhotoError(f"too large at {width:,} × {height:,} pixels: {PAGE_LIMIT_MESSAGE}")
    if sum(map(math.prod, sizes)) > MAX_FILE_PIXELS:
        limit = MAX_FILE_PIXELS // 10**6
        raise PhotoError(f"too large: the limit for all pages together is {limit:,} megapixels")
