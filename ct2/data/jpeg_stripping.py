"""Removes a JPEG's metadata without recompressing it."""

import re

_START_OF_IMAGE, _END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
_APP0, _APP14, _START_OF_SCAN = 0xE0, 0xEE, 0xDA
_SEGMENT_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
# These two segments determine the color space, so they are kept in their minimal form.
_JFIF_SEGMENT = b"\xff\xe0\0\x10JFIF\0\1\1\0\0\1\0\1\0\0"
_ADOBE_PREFIX = b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0"  # the transform flag follows


def strip_metadata(jpeg: bytes) -> bytes:
    """Returns only the tables and scans of the first image, which decode to the same pixels."""
    parts, offset = [_START_OF_IMAGE], len(_START_OF_IMAGE)
    follows_scan_header = False
    while match := _SEGMENT_MARKER.search(jpeg, offset):
        if follows_scan_header:
            parts.append(jpeg[offset : match.start()])
        if match[0] == _END_OF_IMAGE:
            break
        marker, start = match[0][1], match.end()
        offset = start + int.from_bytes(jpeg[start : start + 2])
        payload, follows_scan_header = jpeg[start + 2 : offset], marker == _START_OF_SCAN
        if marker < _APP0:
            parts.append(jpeg[match.start() : offset])
        elif marker == _APP0 and payload.startswith(b"JFIF\0") and len(payload) >= 14:
            parts.append(_JFIF_SEGMENT)
        elif marker == _APP14 and payload.startswith(b"Adobe") and len(payload) >= 12:
            parts.append(_ADOBE_PREFIX + payload[11:12])
    else:
        parts.append(jpeg[offset:] if follows_scan_header else b"")
    return b"".join([*parts, _END_OF_IMAGE])
