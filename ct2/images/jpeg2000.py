"""Reads and writes JPEG 2000, as a JP2 file or as a bare codestream."""

import math
import struct
from typing import Any, BinaryIO

import imagecodecs
import numpy as np

from ct2.errors import PhotoError
from ct2.images.boxes import build_box, find_boxes, iter_boxes
from ct2.images.exif import encode_exif, load_exif
from ct2.images.metadata import read_metadata, read_orientation
from ct2.images.normalize import build_page
from ct2.images.page import Page
from ct2.images.samples import scale_samples, split_alpha

_CODESTREAM_SIGNATURE = b"\xff\x4f\xff\x51"
SIGNATURES = (b"\0\0\0\x0cjP  \r\n\x87\n", _CODESTREAM_SIGNATURE)
_XMP_UUID = bytes.fromhex("be7acfcb97a942e89c71999491e3afac")
_EXIF_UUID = b"JpgTiffExif->JP2"
_KEY_OF_UUID = {
    _XMP_UUID: "xmp",
    _EXIF_UUID: "exif",
    bytes.fromhex("0537cdab9d0c4431a72afa561f2a113e"): "exif",  # Photoshop's
    bytes.fromhex("33c7a4d2b81d4723a0baf1a3e097ad38"): "iptc",
}
_RESOLUTION_BOXES = (b"resc", b"resd")  # of the capture, and for display
_RESOLUTION = struct.Struct(">4H2b")  # vertical and horizontal fractions, then their exponents
_METERS_PER_INCH = 0.0254
_LOSSY_PSNR = 50  # dB


class Jpeg2000Reader:
    def __init__(self, data: bytes) -> None:
        self._data, self._header = data, imagecodecs.jpeg2k_info(data)
        self.format = "J2K" if data.startswith(_CODESTREAM_SIGNATURE) else "JPEG2000"
        height, width, *channels = self._header["shape"]
        if channels > [4]:
            raise PhotoError(f"a JPEG 2000 image with {channels[0]} components is not supported")
        self.sizes = [(width, height)]

    def decode_page(self, index: int, min_side: int | None) -> Page:
        boxes = memoryview(self._data if self.format == "JPEG2000" else b"")
        stored, bits = imagecodecs.jpeg2k_decode(self._data), self._header["bitspersample"]
        for palette in find_boxes(boxes, b"jp2h", b"pclr"):
            bits = (palette[3] & 0x7F) + 1
        black_level = -(2 ** (bits - 1)) if stored.dtype.kind == "i" else 0
        scaled = scale_samples(stored, black_level + 2**bits - 1, black_level)
        profile = self._header["iccprofile"] or b""
        is_cmyk = self._header["colorspace"] == imagecodecs.JPEG2K.CLRSPC.CMYK
        samples = (scaled, None) if is_cmyk or profile[16:20] == b"CMYK" else split_alpha(scaled)
        info = _read_metadata_boxes(boxes)
        exif = load_exif(info.get("exif", b""))
        metadata = read_metadata(exif, info)
        metadata.lossless = self._header["reversible"]
        return build_page(samples, profile, metadata, read_orientation(exif))


def write_jpeg2000(page: Page, format: str, file: BinaryIO) -> None:
    metadata = page.metadata
    encoded = imagecodecs.jpeg2k_encode(
        np.ascontiguousarray(page.stack_alpha()),
        _LOSSY_PSNR if metadata.lossless is False else None,
        codecformat="j2k" if format == "J2K" else "jp2",
    )
    if format == "J2K":
        file.write(encoded)
        return
    for kind, payload in iter_boxes(memoryview(encoded)):
        if kind != b"jp2h":
            file.write(build_box(kind, payload))
            continue
        file.write(build_box(kind, bytes(payload) + _build_resolution_box(metadata.dpi)))
        for uuid, data in ((_EXIF_UUID, encode_exif(metadata)), (_XMP_UUID, metadata.xmp)):
            if data:
                file.write(build_box(b"uuid", uuid + data))


def _read_metadata_boxes(boxes: memoryview) -> dict[str, Any]:
    info: dict[str, Any] = {}
    for payload in find_boxes(boxes, b"xml "):
        if b"adobe:ns:meta/" in (text := bytes(payload)):
            info["xmp"] = text
    for payload in find_boxes(boxes, b"uuid"):
        if key := _KEY_OF_UUID.get(bytes(payload[:16])):
            info[key] = bytes(payload[16:])
    for kind in _RESOLUTION_BOXES:
        for payload in find_boxes(boxes, b"jp2h", b"res ", kind):
            if len(payload) == _RESOLUTION.size:
                y, y_divisor, x, x_divisor, y_exponent, x_exponent = _RESOLUTION.unpack(payload)
                axes = (x, x_divisor, x_exponent), (y, y_divisor, y_exponent)
                dpi = [d and n / d * 10.0**e * _METERS_PER_INCH for n, d, e in axes]
                info.setdefault("dpi", [round(value, 4) for value in dpi])
    return info


def _build_resolution_box(dpi: tuple[float, float] | None) -> bytes:
    if not dpi:
        return b""
    # Pixels per meter are dpi / 254 × 10⁴, which is exact for a whole dpi.
    x_shift, y_shift = (math.floor(math.log10(65_535 / min(value, 65_535))) for value in dpi)
    x, y = int(dpi[0] * 10**x_shift + 1e-6), int(dpi[1] * 10**y_shift + 1e-6)
    payload = _RESOLUTION.pack(y, 254, x, 254, 4 - y_shift, 4 - x_shift)
    return build_box(b"res ", b"".join(build_box(kind, payload) for kind in _RESOLUTION_BOXES))
