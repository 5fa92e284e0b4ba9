"""Decodes image files. The format is detected from the content, not from the file name."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from typing import BinaryIO, Protocol

from PIL import Image

from ct2.errors import PhotoError
from ct2.images import formats, jpeg2000, jpegxl, raw, tiff_reader
from ct2.images.page import Page
from ct2.images.pillow_frame import convert_frame
from ct2.images.pillow_reader import PillowReader

# Pillow's limit of 179 megapixels rejects large scans; raise it to MAX_PAGE_PIXELS.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, formats.MAX_PAGE_PIXELS)
warnings.filterwarnings("ignore", module=r"PIL\.(Tiff|Jpeg)ImagePlugin")  # corrupt EXIF
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


class UnknownFormatError(PhotoError):
    """The content matches no supported image format."""


class _Reader(Protocol):
    format: str
    sizes: list[tuple[int, int]]  # the width and height of each page, from the headers

    def decode_page(self, index: int, min_side: int | None) -> Page: ...


class Photo:
    """An image file with validated headers. `iter_pages` decodes one page at a time."""

    def __init__(self, file: BinaryIO | bytes) -> None:
        with _translate_errors():
            self._reader = _open_reader(io.BytesIO(file) if isinstance(file, bytes) else file)
        formats.check_limits(self._reader.sizes)
        self.format, self.page_count = self._reader.format, len(self._reader.sizes)

    def iter_pages(self, min_side: int | None = None) -> Iterator[Page]:
        """Yields each page. With `min_side`, a JPEG may be downscaled to no less than that size."""
        for index in range(self.page_count):
            yield self._decode_page(index, min_side)

    def _decode_page(self, index: int, min_side: int | None) -> Page:
        with _translate_errors():
            return self._reader.decode_page(index, min_side)


def convert_pil_image(image: Image.Image) -> Page:
    """Converts the current frame of an open Pillow `image` to a Page."""
    formats.check_limits([image.size])
    with _translate_errors():
        return convert_frame(image)


def _open_reader(file: BinaryIO) -> _Reader:
    header = file.read(64)
    file.seek(0)
    if not header:
        raise UnknownFormatError("the file is empty")
    raw.check_signature(header)
    if header.startswith(tiff_reader.SIGNATURES):
        return tiff_reader.TiffReader(file)
    if header.startswith(jpeg2000.SIGNATURES):
        return jpeg2000.Jpeg2000Reader(file.read())
    if header.startswith(jpegxl.SIGNATURES):
        return jpegxl.JpegXlReader(file.read())
    return PillowReader(file, header)


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except PhotoError, MemoryError:
        raise
    except Image.UnidentifiedImageError:
        raise UnknownFormatError("not a photo in a known format") from None
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        raise PhotoError(f"too large: {formats.PAGE_LIMIT_MESSAGE}") from None
    except Exception as error:  # decoders raise arbitrary exception types on corrupt files
        raise PhotoError(f"damaged or cut short: {error or type(error).__name__}") from error
