"""The box structure that JPEG 2000, JPEG XL and AVIF files share."""

import struct
from collections.abc import Iterator


def iter_boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Yields the type and a view of the payload of each box, up to the first invalid one."""
    while len(data) >= 8:
        (size, kind), header_size = struct.unpack_from(">I4s", data), 8
        if size == 1:
            size, header_size = int.from_bytes(data[8:16]), 16
        size = size or len(data)  # 0 extends to the end
        if size < header_size:
            return
        yield kind, data[header_size:size]
        data = data[size:]


def find_boxes(data: memoryview, *path: bytes) -> list[memoryview]:
    """Returns the payloads at `path`, which is a box type for each level of nesting."""
    payloads = [data]
    for kind in path:
        payloads = [box for parent in payloads for k, box in iter_boxes(parent) if k == kind]
    return payloads


def build_box(kind: bytes, payload: bytes | memoryview) -> bytes:
    return struct.pack(">I4s", len(payload) + 8, kind) + payload
