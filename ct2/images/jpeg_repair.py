"""Tells a JPEG that lacks only its end marker from a truncated one."""

import io
import random
import re
from typing import BinaryIO

from PIL import Image

from ct2.errors import PhotoError

_END_MARKER = b"\xff\xd9"
_SEGMENT_MARKER = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")
_START_OF_SCAN = 0xDA
_COEFFICIENT_COUNT = 64
_MAX_FINAL_ZEROS = 8


def has_end_marker(file: BinaryIO) -> bool:
    """`file` must be at the first scan, because an EXIF thumbnail has its own end marker."""
    scan_offset = file.tell()
    file.seek(-2, io.SEEK_END)
    if file.read() == _END_MARKER:
        return True
    file.seek(scan_offset)
    return _END_MARKER in file.read()


def restore_end_marker(data: bytes) -> bytes:
    """Returns `data` with an end marker. Raises PhotoError if any of its image data is missing.

    libjpeg silently fills in what is missing before an end marker. The data is therefore decoded
    again with noise before the marker, which changes the pixels only if the last scan needs more.
    """
    # An interrupted copy can leave zeros, which would decode as image data.
    data = data[: len(data.rstrip(b"\0")) + _MAX_FINAL_ZEROS].removesuffix(b"\xff")
    noise = random.Random(0).randbytes(1024).replace(b"\xff", b"\0")
    # After a cut between two intervals, the decoder reads noise only past a restart marker. It
    # holds back a marker that is one or two ahead of the expected one, so two orders are tried.
    intervals = [noise + bytes([0xFF, marker]) for marker in range(0xD0, 0xD8)] * 2
    tails = b"", b"".join(intervals), b"".join(intervals[4:])
    image, *padded = (Image.open(io.BytesIO(data + tail + _END_MARKER)) for tail in tails)
    has_all_scans = _count_final_coefficients(data) == len(image.getbands()) * _COEFFICIENT_COUNT
    if not has_all_scans or any(image.tobytes() != other.tobytes() for other in padded):
        raise PhotoError("damaged or cut short: the JPEG ends before its image data does")
    return data + _END_MARKER


def _count_final_coefficients(data: bytes) -> int:
    """Counts the (component, coefficient) pairs whose last bit is in a scan of `data`."""
    pairs, offset = set[tuple[int, int]](), 0
    while match := _SEGMENT_MARKER.search(data, offset):
        offset = match.end() + int.from_bytes(data[match.end() : match.end() + 2])
        if match[0][1] == _START_OF_SCAN and offset <= len(data):
            *selectors, first, last, approximation = data[match.end() + 3 : offset]
            if not approximation & 0x0F:
                pairs |= {(c, k) for c in selectors[::2] for k in range(first, last + 1)}
    return len(pairs)
