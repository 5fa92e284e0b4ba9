"""Reads and writes JPEG XL."""

import contextlib
from typing import BinaryIO

import imagecodecs
import numpy as np

from ct2.errors import PhotoError
from ct2.images.boxes import build_box, iter_boxes
from ct2.images.exif import encode_exif, load_exif
from ct2.images.formats import MAX_PAGES
from ct2.images.metadata import read_metadata
from ct2.images.normalize import build_page
from ct2.images.page import Page
from ct2.images.samples import scale_samples

_CONTAINER_SIGNATURE = b"\0\0\0\x0cJXL \r\n\x87\n"
SIGNATURES = (_CONTAINER_SIGNATURE, b"\xff\x0a")
_MAX_EXTRA_CHANNELS = 4
_MAX_METADATA_BYTES = 16 << 20  # of a compressed box, once it is decompressed
_LOSSY_DISTANCE = 0.5  # 1 is the threshold of a visible difference


class JpegXlReader:
    format = "JPEGXL"

    def __init__(self, data: bytes) -> None:
        self._data, self._header = data, imagecodecs.jpegxl_info(data, keeporientation=True)
        frame_count, extras = self._header["frames"], self._header["extrachannels"]
        if len(extras) > _MAX_EXTRA_CHANNELS or imagecodecs.JPEGXL.CHANNEL.BLACK in extras:
            raise PhotoError("a CMYK or multispectral JPEG XL is not supported; save it as RGB")
        height, width = self._header["shape"][frame_count > 1 :][:2]
        self.sizes = [(width, height)] * min(frame_count, MAX_PAGES + 1)

    def decode_page(self, index: int, min_side: int | None) -> Page:
        header, extras = self._header, self._header["extrachannels"]
        stored = imagecodecs.jpegxl_decode(self._data, index, keeporientation=True, planar=False)
        white_level = 1 if stored.dtype.kind == "f" else 2 ** header["bitspersample"] - 1
        samples, alpha = np.atleast_3d(scale_samples(stored, white_level)), None
        channel_count = samples.shape[2] - len(extras)
        if imagecodecs.JPEGXL.CHANNEL.ALPHA in extras:
            alpha_index = channel_count + extras.index(imagecodecs.JPEGXL.CHANNEL.ALPHA)
            alpha = samples[..., alpha_index].copy()
        pixels = samples[..., 0] if channel_count == 1 else samples[..., :3]
        boxes = _read_metadata_boxes(self._data)
        exif = boxes.get(b"Exif", b"")
        exif = exif[4 + int.from_bytes(exif[:4]) :]  # it starts with the offset of its TIFF header
        metadata = read_metadata(load_exif(exif), {"xmp": boxes.get(b"xml ")})
        metadata.lossless = not header["xyb"] and b"jbrd" not in boxes  # a recompressed JPEG
        # The standard gives the codestream's orientation precedence over EXIF's.
        return build_page((pixels, alpha), header["iccprofile"], metadata, header["orientation"])


def write_jpegxl(pages: list[Page], file: BinaryIO) -> None:
    metadata = pages[0].metadata
    encoded = imagecodecs.jpegxl_encode(
        np.stack([page.stack_alpha() for page in pages]),
        distance=_LOSSY_DISTANCE if metadata.lossless is False else None,
        effort=3,
        usecontainer=True,
    )
    file.write(encoded)
    if exif := encode_exif(metadata):
        file.write(build_box(b"Exif", bytes(4) + exif))
    if metadata.xmp:
        file.write(build_box(b"xml ", metadata.xmp))


def _read_metadata_boxes(data: bytes) -> dict[bytes, bytes]:
    payloads = {}
    for kind, payload in iter_boxes(memoryview(data if data[:12] == _CONTAINER_SIGNATURE else b"")):
        if kind in (b"Exif", b"xml ", b"jbrd"):
            payloads[kind] = bytes(payload)
        elif kind == b"brob" and payload[:4] in (b"Exif", b"xml "):
            with contextlib.suppress(imagecodecs.BrotliError):
                content = imagecodecs.brotli_decode(payload[4:], out=_MAX_METADATA_BYTES)
                payloads[bytes(payload[:4])] = content
    return payloads
