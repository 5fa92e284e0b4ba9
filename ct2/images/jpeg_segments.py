"""The JPEG segments that Pillow does not handle: extended XMP, long IPTC and the MPO index."""

import hashlib
import struct
from itertools import accumulate
from typing import Any

from PIL import TiffImagePlugin

from ct2.images.iptc import build_resource_block, extract_iptc
from ct2.images.page import Metadata
from ct2.images.provenance import MARK_PROPERTIES
from ct2.images.xmp import Xmp, qualify_name
from ct2.images.xmp_export import MAX_SEGMENT_BYTES

_APP0, _APP1, _APP2, _APP13, _COMMENT = 0xE0, 0xE1, 0xE2, 0xED, 0xFE
_XMP_ID = b"http://ns.adobe.com/xap/1.0/\0"
_EXTENDED_XMP_ID = b"http://ns.adobe.com/xmp/extension/\0"
_PHOTOSHOP_ID = b"Photoshop 3.0\0"
_GUID_PROPERTY = "xmpNote:HasExtendedXMP"
_DISPARITY_IMAGE = 0x020002  # the MPO type of a stereo pair's frames


def read_segments(segments: list[tuple[str, bytes]]) -> dict[str, Any]:
    """Returns the complete `xmp` and `iptc` in Pillow's list of a JPEG's `segments`."""

    def find_payloads(identifier: bytes) -> list[bytes]:
        return [data[len(identifier) :] for _, data in segments if data.startswith(identifier)]

    packets = find_payloads(_XMP_ID)
    if len(packets) > 1 or find_payloads(_EXTENDED_XMP_ID):
        xmp = Xmp()
        for packet in packets:
            xmp.merge(Xmp(packet))
        guid = (xmp.get_property(_GUID_PROPERTY) or "").strip()
        # Each chunk starts with the total size and its own offset, so sorting puts them in order.
        chunks = sorted(set(find_payloads(_EXTENDED_XMP_ID + guid.encode()))) if guid else []
        xmp.merge(Xmp(b"".join(chunk[8:] for chunk in chunks)))
        packets = [xmp.serialize()]
    iptc = extract_iptc(b"".join(find_payloads(_PHOTOSHOP_ID)))
    return {"xmp": packets[0] if packets else None, "iptc": iptc}


def build_segment_options(metadata: Metadata) -> dict[str, Any]:
    """Returns Pillow's `xmp` and `extra` options for a JPEG."""
    packet, extra = metadata.xmp, b""
    if packet and len(packet) > MAX_SEGMENT_BYTES:
        extra, packet = _build_extended_xmp(packet), None
    if metadata.iptc:
        for _, chunk in _split_payload(build_resource_block(metadata.iptc)):
            extra += _build_segment(_APP13, _PHOTOSHOP_ID + chunk)
    return {"xmp": packet, "extra": extra}


def join_frames(frames: list[bytes]) -> bytes:
    """Returns an MPO file. Pillow's writer gives its frames no type, so they read as previews."""
    index_offset = _skip_segments(frames[0], (_APP0, _APP1))  # the index follows JFIF and EXIF
    sizes = [len(frame) for frame in frames]
    sizes[0] += len(_build_mpo_index(sizes, 0))
    index = _build_mpo_index(sizes, index_offset + 8)
    return b"".join([frames[0][:index_offset], index, frames[0][index_offset:], *frames[1:]])


def replace_metadata(data: bytes, template: bytes) -> bytes:
    """Returns the JPEG `data` with the application and comment segments of `template`."""
    markers = (*range(_APP0, _APP0 + 16), _COMMENT)
    return template[: _skip_segments(template, markers)] + data[_skip_segments(data, markers) :]


def _skip_segments(data: bytes, markers: tuple[int, ...]) -> int:
    """Returns the offset of the first segment whose marker is not in `markers`."""
    offset = 2
    while data[offset + 1] in markers:
        offset += 2 + int.from_bytes(data[offset + 2 : offset + 4])
    return offset


def _build_mpo_index(sizes: list[int], origin: int) -> bytes:
    """Frame offsets are relative to `origin`, the file offset of the index's TIFF header."""
    offsets = [0, *(end - origin for end in accumulate(sizes[:-1]))]
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags[0xB000], tags[0xB001] = b"0100", len(sizes)
    tags[0xB002] = b"".join(
        struct.pack("<3I4x", _DISPARITY_IMAGE, *entry) for entry in zip(sizes, offsets, strict=True)
    )
    return _build_segment(_APP2, b"MPF\0II*\0\x08\0\0\0" + tags.tobytes(8))


def _build_extended_xmp(packet: bytes) -> bytes:
    """The standard segment gets the mark, and then the smallest properties that fit."""
    standard, extended = Xmp(packet), Xmp(packet)
    if len(compact := standard.serialize()) <= MAX_SEGMENT_BYTES:  # it was mostly padding
        return _build_segment(_APP1, _XMP_ID + compact)
    sizes, mark = standard.measure_properties(), set(map(qualify_name, MARK_PROPERTIES))
    names = sorted(sizes, key=lambda name: (name not in mark, sizes[name]))
    totals = accumulate(sizes[name] for name in names)
    kept = {n for n, total in zip(names, totals, strict=True) if total < MAX_SEGMENT_BYTES - 1000}
    standard.remove_properties(lambda name: name not in kept)
    extended.remove_properties(kept.__contains__)
    data = extended.serialize(has_wrapper=False)
    guid = hashlib.md5(data, usedforsecurity=False).hexdigest().upper()
    standard.add_property(_GUID_PROPERTY, [guid])
    segments = [_build_segment(_APP1, _XMP_ID + standard.serialize())]
    for offset, chunk in _split_payload(data):
        header = _EXTENDED_XMP_ID + guid.encode() + struct.pack(">II", len(data), offset)
        segments.append(_build_segment(_APP1, header + chunk))
    return b"".join(segments)


def _split_payload(data: bytes) -> list[tuple[int, bytes]]:
    offsets = range(0, len(data), MAX_SEGMENT_BYTES)
    return [(offset, data[offset : offset + MAX_SEGMENT_BYTES]) for offset in offsets]


def _build_segment(marker: int, payload: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload
