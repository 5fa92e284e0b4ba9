"""Collects a page's metadata from its EXIF and from the other blocks of its file."""

import contextlib
import json
from typing import Any

from PIL import Image
from PIL.ExifTags import Base

from ct2.images.exif import IPTC, XMP, read_descriptive_tags, read_resolution
from ct2.images.page import Metadata


def read_metadata(exif: Image.Exif, info: dict[Any, Any]) -> Metadata:
    """Builds Metadata from `exif` and from `info`, which has Pillow's keys. Corrupt EXIF is ignored."""
    metadata = Metadata(duration=info.get("duration"), bits=info.get("bit_depth"))
    xmp, iptc, exif_dpi = info.get("xmp"), info.get("iptc"), None
    with contextlib.suppress(Exception):
        xmp, iptc = xmp or exif.get(XMP), iptc or exif.get(IPTC)
        exif_dpi = read_resolution(exif)
    with contextlib.suppress(Exception):
        metadata.tags = read_descriptive_tags(exif)
    metadata.dpi = _select_resolution(exif_dpi, info)
    xmp = xmp[0] if isinstance(xmp, tuple) and xmp else xmp  # a TIFF tag of type UNDEFINED
    if isinstance(xmp, str):
        xmp = xmp.encode(errors="replace")
    if isinstance(xmp, bytes):
        if (encoding := json.detect_encoding(xmp)) != "utf-8":  # XMP allows UTF-16 and UTF-32
            xmp = xmp.decode(encoding, "replace").encode()
        metadata.xmp = xmp.replace(b"\0", b"")
    if isinstance(iptc, bytes):
        metadata.iptc = iptc
    if isinstance(info.get("comment"), bytes):
        metadata.comment = info["comment"]
    return metadata


def read_orientation(exif: Image.Exif) -> int | None:
    with contextlib.suppress(Exception):  # Pillow parses a tag on its first access
        return int(exif[Base.Orientation])
    return None


def _select_resolution(
    exif_dpi: tuple[float, float] | None, info: dict[Any, Any]
) -> tuple[float, float] | None:
    candidates = [info.get("dpi"), exif_dpi]
    # Encoders write 72 or 96 into JFIF unasked. In EXIF, 72 means that the resolution is unknown.
    if "jfif" in info and (exif_dpi != (72, 72) or max(info.get("dpi", [0])) <= 96):
        candidates.reverse()
    valid = (dpi for dpi in candidates if dpi and all(1 < value < 65_536 for value in dpi))
    return next(((float(x), float(y)) for x, y in valid), None)
