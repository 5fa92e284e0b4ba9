"""Parses IPTC records, and the Photoshop resource block that contains them."""

import re
import struct
from collections import defaultdict

_RESOURCE_HEADER = b"8BIM\4\4"


def extract_iptc(resources: bytes) -> bytes | None:
    """Returns the IPTC records in a Photoshop resource block."""
    offset = 0
    while resources.startswith(b"8BIM", offset) and offset + 12 <= len(resources):
        start = offset + 12 + resources[offset + 6] // 2 * 2  # after a name of even length
        size = int.from_bytes(resources[start - 4 : start])
        if resources.startswith(_RESOURCE_HEADER, offset):
            return resources[start : start + size]
        offset = start + size + size % 2
    return None


def build_resource_block(iptc: bytes) -> bytes:
    return _RESOURCE_HEADER + struct.pack(">HI", 0, len(iptc)) + iptc + b"\0" * (len(iptc) % 2)


def parse_datasets(iptc: bytes) -> dict[int, list[bytes]]:
    """Returns the values of the application record by dataset number, up to the first corrupt one."""
    datasets, offset = defaultdict(list), 0
    while iptc.startswith(b"\x1c", offset) and offset + 5 <= len(iptc):
        record, number, size = struct.unpack_from(">BBH", iptc, offset + 1)
        offset += 5
        if size & 0x8000:  # the low bits are the length of an extended size field
            end = offset + (size & 0x7FFF)
            size, offset = int.from_bytes(iptc[offset:end]), end
        if record == 2:
            datasets[number].append(iptc[offset : offset + size])
        offset = min(offset + size, len(iptc))
    return dict(datasets)


def format_date(text: str) -> str:
    """Converts IPTC's YYYYMMDD, where 00 is an unknown part, to ISO 8601."""
    return re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", text).partition("-00")[0]
