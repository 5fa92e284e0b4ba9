"""XMP in GIF, which Pillow neither reads nor writes."""

_XMP_HEADER = b"!\xff\x0bXMP DataXMP"
# A decoder reads the packet as sub-blocks. From any offset, this ramp leads it to the terminator.
_XMP_TRAILER = bytes([1, *range(255, -1, -1), 0])


def read_gif_xmp(data: bytes) -> bytes:
    packet, trailer, _ = data.partition(_XMP_HEADER)[2].partition(_XMP_TRAILER)
    return packet if trailer else b""


def insert_gif_xmp(data: bytes, packet: bytes | None) -> bytes:
    return b"GIF89a" + data[6:-1] + _XMP_HEADER + packet + _XMP_TRAILER + b";" if packet else data
