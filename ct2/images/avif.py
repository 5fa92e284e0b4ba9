"""The AVIF header fields that Pillow does not expose: bit depth and play count."""

from ct2.images.boxes import find_boxes


def read_avif_depth(data: bytes) -> int:
    flags = data[data.find(b"av1C") + 6]
    return 8 if not flags & 0x40 else 12 if flags & 0x20 else 10


def read_avif_play_count(data: bytes) -> int:
    """A track repeats its edit list for its whole duration. Without one, browsers loop forever."""
    for track in find_boxes(memoryview(data), b"moov", b"trak"):
        for edits in find_boxes(track, b"edts", b"elst"):
            if not edits[3] & 1:  # the repeat flag
                return 1
            duration = _get_duration_field(find_boxes(track, b"tkhd")[0], 8)
            if (period := _read_period(edits)) and set(duration) != {0xFF}:
                return -(-int.from_bytes(duration) // period)
    return 0


def set_avif_play_count(data: memoryview, play_count: int) -> None:
    """Edits a file from Pillow, which always loops forever and records the time of encoding."""
    for movie in find_boxes(data, b"moov"):
        headers = [(header, 4) for header in find_boxes(movie, b"mvhd")]
        headers += [(header, 8) for header in find_boxes(movie, b"trak", b"tkhd")]
        if play_count:
            period = _read_period(find_boxes(movie, b"trak", b"edts", b"elst")[0])
            for header, gap in headers:
                field = _get_duration_field(header, gap)
                field[:] = (period * play_count).to_bytes(len(field))
        for header in [h for h, _ in headers] + find_boxes(movie, b"trak", b"mdia", b"mdhd"):
            size = 2 * _get_time_size(header)
            header[4 : 4 + size] = bytes(size)  # the two timestamps, for reproducible output


def _get_time_size(box: memoryview) -> int:
    return 8 if box[0] == 1 else 4  # by the version of the box


def _get_duration_field(header: memoryview, gap: int) -> memoryview:
    """The duration is `gap` bytes after the two timestamps."""
    size = _get_time_size(header)
    return header[4 + 2 * size + gap :][:size]


def _read_period(edits: memoryview) -> int:
    return int.from_bytes(edits[8 : 8 + _get_time_size(edits)])
