"""Reads and builds EXIF. Tags that describe the source's pixel encoding are dropped."""

import codecs
import contextlib
from typing import Any

from PIL import Image
from PIL.ExifTags import GPS, IFD, Base

from ct2.images.page import Metadata

XMP, IPTC = 700, 33723
UTF16_PREFIX = b"UNICODE\0"
_DESCRIPTIVE_TAGS = {
    Base.DocumentName, Base.ImageDescription, Base.Make, Base.Model, Base.PageName,
    Base.PageNumber, Base.Software, Base.DateTime, Base.Artist, Base.HostComputer, Base.Copyright,
    Base.Rating, Base.RatingPercent, Base.ImageID, Base.XPTitle, Base.XPComment, Base.XPAuthor,
    Base.XPKeywords, Base.XPSubject, Base.ImageUniqueID,
}  # fmt: skip
# MakerNote contains offsets into the source file; the others describe the source's samples.
_STALE_TAGS = {
    Base.MakerNote, Base.ExifImageWidth, Base.ExifImageHeight, Base.ColorSpace, Base.Gamma,
    Base.ComponentsConfiguration, Base.CompressedBitsPerPixel, IFD.Interop, Base.Orientation,
}  # fmt: skip
# Their UTF-16 has the byte order of the EXIF block. `Metadata.tags` stores it big-endian.
_ENCODED_TEXT_TAGS = {Base.UserComment, GPS.GPSProcessingMethod, GPS.GPSAreaInformation}
_UNITS_PER_INCH = {2: 1.0, 3: 2.54}


def load_exif(data: bytes) -> Image.Exif:
    """Parses an EXIF block. A corrupt one gives no tags."""
    exif = Image.Exif()
    with contextlib.suppress(Exception):
        exif.load(data)
    return exif


def read_resolution(exif: Image.Exif) -> tuple[float, float] | None:
    scale = _UNITS_PER_INCH.get(exif.get(Base.ResolutionUnit, 2))
    if not scale or Base.XResolution not in exif:
        return None
    x = exif[Base.XResolution]
    return float(x) * scale, float(exif.get(Base.YResolution, x)) * scale


def read_descriptive_tags(exif: Image.Exif) -> dict[int, Any]:
    tags = _filter_writable(None, {tag: exif[tag] for tag in _DESCRIPTIVE_TAGS if tag in exif})
    for group in (IFD.Exif, IFD.GPSInfo):
        if group in exif:
            values = {
                tag: value for tag, value in exif.get_ifd(group).items() if tag not in _STALE_TAGS
            }
            tags[group] = _filter_writable(group, _convert_utf16(values, exif.endian, ">")) or None
    return {int(tag): value for tag, value in tags.items() if value is not None}


def build_exif(metadata: Metadata, byte_order: str = ">") -> Image.Exif:
    exif = Image.Exif()
    exif.endian = byte_order
    for tag, value in metadata.tags.items():
        exif[tag] = _convert_utf16(value, ">", byte_order) if isinstance(value, dict) else value
    if metadata.dpi:
        exif[Base.XResolution], exif[Base.YResolution] = metadata.dpi
        exif[Base.ResolutionUnit] = 2
    return exif


def encode_exif(metadata: Metadata) -> bytes:
    """Returns an EXIF block that starts with its TIFF header, or no bytes if there are no tags."""
    return build_exif(metadata).tobytes()[6:] if metadata.tags or metadata.dpi else b""


def _convert_utf16(tags: dict[int, Any], source: str | None, target: str) -> dict[int, Any]:
    """Returns `tags` with UTF-16 text in byte order `target`. A byte order mark overrides `source`."""
    converted = dict(tags)
    for tag in _ENCODED_TEXT_TAGS & tags.keys():
        if isinstance(tags[tag], bytes) and tags[tag].startswith(UTF16_PREFIX):
            text, order = tags[tag].removeprefix(UTF16_PREFIX), source or ">"
            if marked := {codecs.BOM_UTF16_LE: "<", codecs.BOM_UTF16_BE: ">"}.get(text[:2]):
                text, order = text[2:], marked
            units = bytearray(text[: len(text) // 2 * 2])
            if order != target:
                units[::2], units[1::2] = units[1::2], units[::2]
            converted[tag] = UTF16_PREFIX + units
    return converted


def _filter_writable(group: int | None, tags: dict[int, Any]) -> dict[int, Any]:
    """Returns the `tags` that Pillow can serialize; cameras store some with the wrong type."""
    writable = {}
    for tag, value in tags.items():
        with contextlib.suppress(Exception):
            # Pillow reads text as Latin-1 but writes ASCII; bytes preserve "©" and "é".
            is_non_ascii = isinstance(value, str) and not value.isascii()
            raw = value.encode("latin-1") if is_non_ascii else value
            probe = Image.Exif()
            probe.update({group: {tag: raw}} if group else {tag: raw})
            probe.tobytes()
            writable[tag] = raw
    return writable
