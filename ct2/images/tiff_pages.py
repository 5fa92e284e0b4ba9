"""Finds the pages of a TIFF among its previews, pyramid levels and transparency masks."""

import contextlib
import itertools
import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np
import tifffile
from PIL.ExifTags import Base

from ct2.errors import PhotoError
from ct2.images.formats import MAX_PAGES, check_limits

_MAX_DIRECTORIES = 16 * MAX_PAGES
_MAX_LEVEL_DISTANCE = 8  # in directories, between an unflagged level and its larger image
_MAX_LEVEL_SCALE = 0.75
_RESIZE_METHODS = (cv2.INTER_AREA, cv2.INTER_NEAREST, cv2.INTER_NEAREST_EXACT, cv2.INTER_LINEAR)


class TiffImage(NamedTuple):
    directory: tifffile.TiffPage
    parent: tifffile.TiffPage | None = None  # of a SubIFD
    mask: tifffile.TiffPage | None = None

    @property
    def size(self) -> tuple[int, int]:
        return self.directory.imagewidth, self.directory.imagelength

    @property
    def area(self) -> int:
        return math.prod(self.size)


def list_images(tiff: tifffile.TiffFile) -> list[TiffImage]:
    """Returns every directory, with each one's SubIFDs after it."""
    images = dict[int, TiffImage]()  # by offset, because a corrupt file can have a cycle
    pending = [TiffImage(page.aspage()) for page in tiff.pages[: _MAX_DIRECTORIES + 1]][::-1]
    while pending:
        image = pending.pop()
        if len(images) == _MAX_DIRECTORIES:
            raise PhotoError(f"too many pages: the limit is {MAX_PAGES:,}")
        if images.setdefault(image.directory.offset, image) is image and image.directory.subifds:
            with contextlib.suppress(tifffile.TiffFileError):  # editors leave stale pointers
                children = list(image.directory.pages)[::-1]
                pending += [TiffImage(child.aspage(), image.directory) for child in children]
    directories = [image.directory for image in images.values()]
    if directories and all(directory.is_reduced for directory in directories):
        _check_standalone_preview(tiff, directories[0])
    return list(images.values())


def select_pages(
    images: list[TiffImage], decode_gray: Callable[[TiffImage], np.ndarray]
) -> list[TiffImage]:
    """Returns the full-size pages. `decode_gray` is called only for a likely unflagged pyramid."""
    pages = _drop_declared_previews(_attach_masks(images))
    check_limits([page.size for page in pages])

    @lru_cache(maxsize=3)
    def get_gray(index: int) -> np.ndarray:
        return decode_gray(pages[index])

    def is_level(index: int) -> bool:
        start = max(0, index - _MAX_LEVEL_DISTANCE)
        return any(
            _has_level_shape(pages[index], pages[other])
            and _is_downscaled_copy(get_gray(index), get_gray(other))
            for other in range(start, min(len(pages), index + _MAX_LEVEL_DISTANCE + 1))
        )

    return [page for index, page in enumerate(pages) if not is_level(index)]


def _check_standalone_preview(tiff: tifffile.TiffFile, first: tifffile.TiffPage) -> None:
    """A preview is a valid page only if its file does not refer to an image that is unreadable."""
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    has_dangling_pointer = any(tiff.filehandle.read(tiff.tiff.offsetsize))
    if has_dangling_pointer or first.subifds or first.is_dng:
        raise PhotoError("only its preview is readable: it is a camera raw file, or is cut short")


def _attach_masks(images: list[TiffImage]) -> list[TiffImage]:
    """A mask belongs to the last image of its size before it."""
    pictures, last_index = list[TiffImage](), dict[tuple[int, int], int]()
    for image in images:
        directory = image.directory
        if directory.is_mask or directory.photometric == tifffile.PHOTOMETRIC.MASK:
            if (index := last_index.get(image.size)) is not None:
                pictures[index] = pictures[index]._replace(mask=directory)
        elif image.area or not (image.parent or directory.is_reduced):
            last_index[image.size] = len(pictures)
            pictures.append(image)
    return pictures


def _drop_declared_previews(images: list[TiffImage]) -> list[TiffImage]:
    """A preview is flagged as reduced, or is the smaller of a SubIFD and its parent."""
    full_area = max((image.area for image in images if not image.directory.is_reduced), default=0)
    previews = {
        i.directory.offset for i in images if i.directory.is_reduced and i.area <= full_area
    }
    for image in images:
        if image.parent and (parent := TiffImage(image.parent)).area != image.area:
            previews.add(min(image, parent, key=lambda item: item.area).directory.offset)
    return [image for image in images if image.directory.offset not in previews]


def _has_level_shape(small: TiffImage, large: TiffImage) -> bool:
    """True if `small` is not declared as a page, and is `large` scaled down to within a pixel."""
    (width, height), (full_width, full_height) = small.size, large.size
    return (
        width <= _MAX_LEVEL_SCALE * full_width
        and abs(width * full_height - height * full_width) <= full_width + full_height
        and not small.directory.is_multipage
        and Base.PageNumber not in small.directory.tags
    )


def _is_downscaled_copy(small: np.ndarray, large: np.ndarray) -> bool:
    """Compares two uint8 gray images. It is strict, because a false match would lose a page."""
    # A pyramid with a whole factor drops or pads its last rows and columns, and stretches nothing.
    factor = round(max(large.shape) / max(small.shape))
    height, width = (factor * side for side in small.shape)
    aligned = np.pad(large, (0, 2 * factor), "edge")[:height, :width]
    actual = cv2.blur(small, (5, 5))
    for source, method in itertools.product((large, aligned), _RESIZE_METHODS):
        # The blur removes ringing and compression noise, but not a pen stroke.
        expected = cv2.blur(cv2.resize(source, small.shape[::-1], interpolation=method), (5, 5))
        error, contrast = cv2.absdiff(expected, actual), cv2.meanStdDev(expected)[1].item()
        if error.max() < 24 and error.mean() < min(4, 0.2 * contrast):
            return True
    return False
