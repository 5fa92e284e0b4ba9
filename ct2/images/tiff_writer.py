"""Writes 8-bit and 16-bit TIFF, one page at a time."""

import struct
from collections.abc import Iterable
from typing import BinaryIO

import imagecodecs
import numpy as np
from PIL import TiffImagePlugin, TiffTags
from PIL.ExifTags import Base

from ct2.errors import PhotoError
from ct2.images.exif import IPTC, XMP, build_exif
from ct2.images.page import Page
from ct2.images.profiles import get_srgb_profile
from ct2.images.xmp_export import export_to_xmp

_STRIP_PIXELS = 1 << 18


def write_tiff(pages: Iterable[Page], file: BinaryIO) -> None:
    """Writes `pages` with Pillow's IFD encoder, because tifffile cannot write EXIF or GPS tags."""
    file.write(b"II*\0\0\0\0\0")
    pointer_offset = 4
    for page in pages:
        pointer_offset = _append_page(page, file, pointer_offset)
        del page  # free it before the next page is decoded


def _append_page(page: Page, file: BinaryIO, pointer_offset: int) -> int:
    """Writes `page`, linked from `pointer_offset`. Returns the offset of its next-IFD pointer."""
    height, width = page.pixels.shape[:2]
    strip_rows = max(1, _STRIP_PIXELS // width)
    offsets, sizes = [], []
    for row in range(0, height, strip_rows):
        alpha = None if page.alpha is None else page.alpha[row : row + strip_rows]
        strip = np.ascontiguousarray(Page(page.pixels[row : row + strip_rows], alpha).stack_alpha())
        data = strip.data.cast("B")
        if not page.metadata.uncompressed:
            data = imagecodecs.deflate_encode(imagecodecs.delta_encode(strip, axis=1), level=1)
        offsets.append(file.tell())
        sizes.append(file.write(data))
    file.write(b"\0" * (file.tell() % 2))
    ifd_offset = file.tell()
    if ifd_offset > 0xFF00_0000:
        raise PhotoError("the result is past the 4 GB that a TIFF holds; split its pages")

    channels = 3 if page.alpha is None else 4
    tags = TiffImagePlugin.ImageFileDirectory_v2(prefix=b"II")
    xmp = export_to_xmp(page.metadata, "TIFF").xmp
    for tag, value in ((XMP, xmp), (IPTC, page.metadata.iptc)):
        if value:
            tags.tagtype[tag] = TiffTags.BYTE if tag == XMP else TiffTags.UNDEFINED
            tags[tag] = value
    tags[Base.InterColorProfile] = get_srgb_profile()
    tags.update(build_exif(page.metadata, "<"))
    tags[Base.ImageWidth], tags[Base.ImageLength] = width, height
    tags[Base.BitsPerSample] = (8 * page.pixels.itemsize,) * channels
    tags[Base.Compression] = 1 if page.metadata.uncompressed else 8
    tags[Base.PhotometricInterpretation] = 2
    tags[Base.SamplesPerPixel] = channels
    tags[Base.RowsPerStrip], tags[Base.StripByteCounts] = strip_rows, tuple(sizes)
    tags[Base.PlanarConfiguration] = 1
    if not page.metadata.uncompressed:
        tags[Base.Predictor] = 2
    if page.alpha is not None:
        tags[Base.ExtraSamples] = 2
    # Pillow assumes that the strips follow the IFD. Here they precede it, so patch the offsets.
    tags[Base.StripOffsets] = (0,) * len(offsets)
    ifd = bytearray(tags.tobytes(ifd_offset))
    entry_offset = 2 + 12 * sorted(tags).index(Base.StripOffsets) + 8
    if len(offsets) > 1:
        entry_offset = struct.unpack_from("<L", ifd, entry_offset)[0] - ifd_offset
    struct.pack_into(f"<{len(offsets)}L", ifd, entry_offset, *offsets)
    file.write(ifd)
    file.seek(pointer_offset)
    file.write(struct.pack("<L", ifd_offset))
    file.seek(0, 2)
    return ifd_offset + 2 + 12 * len(tags)
