"""The parts of PNG that Pillow does not apply: gamma, significant bits and raw profiles."""

import contextlib
import re
import struct
from typing import Any

import imagecodecs
import numpy as np
from PIL import PngImagePlugin

from ct2.images.iptc import extract_iptc
from ct2.images.page import Metadata
from ct2.images.samples import convert_gamma, scale_samples

_XMP_KEYWORD = "XML:com.adobe.xmp"
_RAW_PROFILE_PREFIX = "Raw profile type "
# ImageMagick copies every EXIF tag to a text chunk, including those of the source's encoding.
_NON_TEXT_KEYWORD = re.compile(
    rf"{_XMP_KEYWORD}$|{_RAW_PROFILE_PREFIX}|exif$|exif:thumbnail|(\w+:)+Orientation$",
    re.IGNORECASE,
)
_SRGB_GAMMA_RANGE = (0.45, 0.46)  # encoders write 1 / 2.2 to mean sRGB


def filter_text(text: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in text.items() if not _NON_TEXT_KEYWORD.match(key)}


def read_text_profiles(info: dict[Any, Any]) -> dict[str, bytes]:
    """Returns the `exif`, `xmp`, `iptc` and `icc_profile` that are stored in text chunks."""
    profiles = {}
    for key, value in info.items():
        if key == _XMP_KEYWORD and isinstance(value, str):
            with contextlib.suppress(UnicodeError):  # Pillow decodes tEXt and zTXt as Latin-1
                profiles["xmp"] = value.encode("latin-1")
        elif isinstance(key, str) and key.startswith(_RAW_PROFILE_PREFIX):
            with contextlib.suppress(ValueError):
                _name, _size, *digits = value.split()
                data, kind = bytes.fromhex("".join(digits)), key.split()[-1].lower()
                if kind == "xmp" or data.startswith(b"http://ns.adobe.com/xap/"):
                    profiles["xmp"] = data[data.index(b"<") :]
                elif kind in ("exif", "app1"):
                    profiles["exif"] = data
                elif kind in ("icc", "icm"):
                    profiles["icc_profile"] = data
                elif iptc := extract_iptc(data) or (kind == "iptc" and data):
                    profiles["iptc"] = iptc
    return profiles


def apply_gamma(pixels: np.ndarray, info: dict[Any, Any]) -> np.ndarray:
    """Applies the gAMA chunk, over which an ICC profile and the sRGB chunk have precedence."""
    gamma, (low, high) = info.get("gamma"), _SRGB_GAMMA_RANGE
    if not gamma or low <= gamma <= high or info.get("icc_profile") or "srgb" in info:
        return pixels
    return convert_gamma(pixels, 1 / gamma)


def decode_png_16_bit(data: bytes) -> np.ndarray:
    """PNG requires full-range samples, but some scanners store the sBIT bits unscaled."""
    samples = imagecodecs.png_decode(data)
    channels = np.atleast_3d(samples)
    for channel, bits in zip(np.moveaxis(channels, 2, 0), _find_chunk(data, b"sBIT"), strict=False):
        # In a dark channel that was scaled as required, the bits below sBIT are 0 or 1.
        if 8 <= bits < 16 and channel.max() < 1 << bits and (channel % (1 << 16 - bits)).max() > 1:
            channel[:] = scale_samples(channel, (1 << bits) - 1)
    return samples


def build_text_chunks(metadata: Metadata) -> PngImagePlugin.PngInfo:
    chunks = PngImagePlugin.PngInfo()
    for key, value in metadata.text.items():
        chunks.add_text(key, value)
    if metadata.xmp:
        chunks.add(b"iTXt", _XMP_KEYWORD.encode() + bytes(5) + metadata.xmp)
    return chunks


def _find_chunk(data: bytes, expected_kind: bytes) -> bytes:
    """Returns the payload of a chunk that precedes the pixels, or no bytes."""
    offset, kind = 8, b""
    while kind != b"IDAT":
        size, kind = struct.unpack_from(">I4s", data, offset)
        if kind == expected_kind:
            return data[offset + 8 : offset + 8 + size]
        offset += size + 12
    return b""
