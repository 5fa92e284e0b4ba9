"""Reads TIFF: with Pillow up to 8 bits per sample, and with tifffile above that."""

import io
import struct
from typing import Any, BinaryIO, cast

import cv2
import numpy as np
import tifffile
from PIL import Image, TiffImagePlugin
from PIL.ExifTags import Base

from ct2.errors import PhotoError
from ct2.images import raw
from ct2.images.exif import IPTC
from ct2.images.iptc import extract_iptc
from ct2.images.metadata import read_metadata, read_orientation
from ct2.images.normalize import build_page
from ct2.images.orientation import ORIENTATIONS, orient_samples
from ct2.images.page import Metadata, Page, Samples, to_8_bits
from ct2.images.pillow_frame import MAX_SAMPLE_TAGS, load_samples
from ct2.images.samples import find_white_level, scale_samples
from ct2.images.tiff_pages import TiffImage, list_images, select_pages

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_CHANNEL_COUNTS = {"MINISWHITE": 1, "MINISBLACK": 1, "RGB": 3, "SEPARATED": 4}
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # each of the others is its own inverse


class TiffReader:
    format = "TIFF"

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._tiff = file, tifffile.TiffFile(file)
        images = list_images(self._tiff)
        raw.check_directories([image.directory for image in images])
        self._pages = select_pages(images, self._decode_gray)
        self.sizes = [page.size for page in self._pages]

    def decode_page(self, index: int, min_side: int | None) -> Page:
        directory, parent, mask = self._pages[index]
        metadata, orientation = self._read_metadata(directory)
        # A file that starts with a preview has its description there.
        first = parent or (self._tiff.pages.first if index == 0 else directory)
        if first.offset != directory.offset:
            inherited, first_orientation = self._read_metadata(first)
            metadata.tags = inherited.tags | metadata.tags
            metadata.xmp = metadata.xmp or inherited.xmp
            metadata.iptc = metadata.iptc or inherited.iptc
            orientation = orientation or (first_orientation if parent else None)
        pixels, alpha = self._decode_samples(directory)
        if (
            mask
            and alpha is None
            and not (opacity := mask.asarray(squeeze=False)[0, 0, ..., 0]).all()
        ):
            alpha = (opacity > 0).astype(pixels.dtype) * np.iinfo(pixels.dtype).max
        profile = None if directory.photometric == raw.LINEAR_RAW else directory.iccprofile
        return build_page((pixels, alpha), profile, metadata, orientation)

    def _read_metadata(self, directory: tifffile.TiffPage) -> tuple[Metadata, int | None]:
        """Returns the metadata and the orientation."""
        exif, tags = Image.Exif(), directory.tags
        exif.bigtiff, exif.endian = self._tiff.is_bigtiff, self._tiff.byteorder
        exif.load_from_fp(self._file, directory.offset)
        metadata = read_metadata(exif, {})
        if IPTC in tags:
            metadata.iptc = tags[IPTC].astuple()[3]
        elif Base.ImageResources in tags:
            metadata.iptc = extract_iptc(tags[Base.ImageResources].astuple()[3])
        metadata.uncompressed = directory.compression == tifffile.COMPRESSION.NONE
        return metadata, read_orientation(exif)

    def _decode_samples(self, directory: tifffile.TiffPage) -> Samples:
        """Returns the samples in their stored orientation."""
        if np.max(directory.bitspersample) > 8 or directory.photometric == raw.LINEAR_RAW:
            return _decode_high_depth(directory)
        view = _DirectoryView(self._file, self._tiff, directory.offset)
        image = TiffImagePlugin.TiffImageFile(cast(BinaryIO, view))
        applied = read_orientation(image.getexif()) or 1  # Pillow applies it on load
        inverse = _INVERSE_ORIENTATIONS.get(applied, applied) if applied in ORIENTATIONS else 1
        return orient_samples(load_samples(image), inverse)

    def _decode_gray(self, image: TiffImage) -> np.ndarray:
        pixels = to_8_bits(self._decode_samples(image.directory)[0])
        return pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)


class _DirectoryView:
    """A TIFF whose header points to the directory at `offset`, since Pillow cannot seek to a SubIFD."""

    def __init__(self, file: BinaryIO, tiff: tifffile.TiffFile, offset: int) -> None:
        self._file, pointer = file, struct.pack(tiff.tiff.offsetformat, offset)
        file.seek(0)
        self._header = io.BytesIO(file.read(len(pointer)) + pointer)
        file.seek(0)

    def read(self, size: int = -1) -> bytes:
        self._header.seek(self._file.tell())
        data = self._file.read(size)
        header = self._header.read(len(data))
        return header + data[len(header) :] if header else data

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def _decode_high_depth(directory: tifffile.TiffPage) -> Samples:
    """Returns the gray, RGB or CMYK samples of `directory` and its alpha, scaled to uint16."""
    kind, bits = tifffile.PHOTOMETRIC(directory.photometric).name, directory.bitspersample
    is_raw = directory.photometric == raw.LINEAR_RAW
    channels = (1 if directory.samplesperpixel < 3 else 3) if is_raw else _CHANNEL_COUNTS.get(kind)
    if channels is None or directory.imagedepth > 1:
        raise PhotoError(f"a {bits}-bit {kind} TIFF is not supported; save it as RGB")
    stored = directory.asarray(squeeze=False, maxworkers=1)  # [planes, 1, H, W, samples]
    samples = stored[0, 0] if len(stored) == 1 else np.moveaxis(stored[:, 0, :, :, 0], 0, -1)
    color = samples[..., 0] if channels == 1 else samples[..., :channels]
    if is_raw:
        return raw.develop_linear_raw(color, directory), None
    declared = np.hstack([directory.tags.valueof(tag, 0) for tag in MAX_SAMPLE_TAGS])
    pixels, alpha = scale_samples(color, find_white_level(color, bits, declared)), None
    # An "unspecified" extra sample is a scanner's infrared channel, not transparency.
    if directory.extrasamples and directory.extrasamples[0] != tifffile.EXTRASAMPLE.UNSPECIFIED:
        alpha = samples[..., channels].copy()
        alpha = scale_samples(alpha, find_white_level(alpha, bits, declared))
        if directory.extrasamples[0] == tifffile.EXTRASAMPLE.ASSOCALPHA:
            for row, opacity in zip(np.atleast_3d(pixels), alpha, strict=True):
                row[:] = np.minimum(row * (65535 / np.maximum(opacity, 1))[:, None] + 0.5, 65535)
    if kind == "MINISWHITE":
        np.invert(pixels, out=pixels)
    return pixels, alpha
