"""Reads the formats that Pillow opens, at their full bit depth."""

import io
import re
from collections.abc import Iterator
from functools import cached_property
from typing import BinaryIO

import imagecodecs
import numpy as np
import pillow_heif
from PIL import Image

from ct2.images.avif import read_avif_depth, read_avif_play_count
from ct2.images.formats import MAX_PAGES
from ct2.images.gif import read_gif_xmp
from ct2.images.jpeg_repair import has_end_marker, restore_end_marker
from ct2.images.page import Page
from ct2.images.pillow_frame import convert_frame
from ct2.images.png import decode_png_16_bit
from ct2.images.samples import scale_samples

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)

_FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "HEIF", "AVIF", "PPM"]
_NETPBM_SIGNATURES = (b"P2", b"P3", b"P5", b"P6")


class PillowReader:
    def __init__(self, file: BinaryIO, header: bytes) -> None:
        self._file, self._header = file, header
        self._image = Image.open(file, formats=_FORMATS)
        self._lacks_end_marker = self._image.format == "JPEG" and not has_end_marker(file)
        self.format = str(self._image.format).replace("MPO", "JPEG")
        self.sizes = self._read_page_sizes()
        self._play_count = self._read_play_count() if len(self.sizes) > 1 else 1

    def decode_page(self, index: int, min_side: int | None) -> Page:
        image, is_single_page = self._image, len(self.sizes) == 1
        if self._lacks_end_marker:
            image = Image.open(io.BytesIO(restore_end_marker(self._read_bytes())))
        image.seek(index)
        if min_side and is_single_page:
            image.draft(None, (min_side, min_side))
        if self.format == "GIF":
            image.info["xmp"] = self._gif_xmp
        page = convert_frame(image, self._decode_full_depth(index))
        page.verbatim &= image.size == self.sizes[index] and not self._lacks_end_marker
        page.metadata.play_count = self._play_count
        if self.format == "WEBP":
            page.metadata.lossless = b"VP8L" in _iter_riff_chunks(self._file)
        if is_single_page:
            image.im = Image.new("L", (0, 0)).im  # frees Pillow's copy of a large scan
        return page

    @cached_property
    def _gif_xmp(self) -> bytes:
        return read_gif_xmp(self._read_bytes())

    def _read_page_sizes(self) -> list[tuple[int, int]]:
        image = self._image
        frame_count = getattr(image, "n_frames", 1)
        if image.format == "MPO":
            # Cameras store previews and gain maps as MPO frames; only Multi-Frame types are pages.
            types = [entry["Attribute"]["MPType"] for entry in image.mpinfo[0xB002]]  # type: ignore[attr-defined]
            frame_count = frame_count if all("Multi-Frame" in kind for kind in types[1:]) else 1
        if image.format not in ("MPO", "HEIF") or frame_count > MAX_PAGES:
            return [image.size] * min(frame_count, MAX_PAGES + 1)
        sizes = []
        for index in range(frame_count):
            image.seek(index)
            sizes.append(image.size)
        return sizes

    def _read_play_count(self) -> int:
        if self.format == "AVIF":
            return read_avif_play_count(self._read_bytes())
        if (loop := self._image.info.get("loop")) is None:
            return 1
        return loop + 1 if loop and self.format == "GIF" else loop  # GIF counts only the repeats

    def _decode_full_depth(self, index: int) -> np.ndarray | None:
        """Returns the samples for the formats that Pillow would reduce to 8 bits, or None."""
        info = self._image.info
        if self.format == "PNG" and self._header[24] == 16 and len(self.sizes) == 1:
            return decode_png_16_bit(self._read_bytes())
        if self.format == "HEIF" and info.get("bit_depth", 8) > 8:
            heif = pillow_heif.open_heif(self._read_bytes(), convert_hdr_to_8bit=False)
            return np.array(heif[index])
        if self.format == "AVIF" and (bits := read_avif_depth(self._read_bytes())) > 8:
            info["bit_depth"] = bits
            return scale_samples(imagecodecs.avif_decode(self._read_bytes(), index), 2**bits - 1)
        if self._header.startswith(_NETPBM_SIGNATURES):
            return self._decode_netpbm()
        return None

    def _decode_netpbm(self) -> np.ndarray | None:
        """Also replaces Pillow's decoders for ASCII and unusual maxvals, which loop in Python."""
        image, tile = self._image, self._image.tile[0]
        if not isinstance(tile.args, tuple):  # binary samples that need no scaling
            return None
        data, maxval = self._read_bytes(), tile.args[-1]
        shape = image.height, image.width, len(image.getbands())
        dtype, count = np.dtype("u1" if maxval < 256 else ">u2"), int(np.prod(shape))
        if tile.codec_name == "ppm_plain":
            text = re.sub(rb"#[^\r\n]*", b"", data[tile.offset :])
            samples = np.fromstring(text, np.int32, sep=" ")[:count].clip(0, maxval).astype(dtype)
        else:
            samples = np.frombuffer(data, dtype, count, tile.offset)
        return scale_samples(samples.reshape(shape), maxval)

    def _read_bytes(self) -> bytes:
        position = self._file.tell()  # Pillow continues from it in a GIF
        self._file.seek(0)
        data = self._file.read()
        self._file.seek(position)
        return data


def _iter_riff_chunks(file: BinaryIO) -> Iterator[bytes]:
    file.seek(12)
    while len(header := file.read(8)) == 8:
        yield header[:4]
        # An ANMF chunk is a 16-byte header followed by nested chunks.
        size = 16 if header[:4] == b"ANMF" else int.from_bytes(header[4:], "little")
        file.seek(size + size % 2, io.SEEK_CUR)
