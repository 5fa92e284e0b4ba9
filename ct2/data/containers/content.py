"""Opens the bytes of an entry, through the layers of compression around it."""

import io
import threading
from functools import lru_cache, partial
from typing import BinaryIO

from ct2.data.containers.decompression import DecompressedStream, Reader
from ct2.data.containers.limits import Budget
from ct2.data.entry import STORED, Entry, Layer
from ct2.storage import Location, S3Path
from ct2.storage.files import RangeFile

# Held while a shared stream is read. Holding it for a whole chunk keeps the reads ascending.
STREAM_LOCK = threading.RLock()


def open_reader(entry: Entry) -> Reader:
    """Returns the reader of the stream that `entry.offset` refers to."""
    if not entry.owns_last_layer:
        return _open_shared_reader(entry.file, entry.stamp, entry.layers)
    parent = _open_shared_reader(entry.file, entry.stamp, entry.layers[:-1])
    return open_layer(parent, entry.layers[-1])


def open_layer(parent: Reader, layer: Layer, budget: Budget | None = None) -> Reader:
    span = slice_reader(parent, layer.offset, layer.size)
    return span if layer.codec == STORED else DecompressedStream(span, layer.codec, budget).read


def open_file(reader: Reader, entry: Entry) -> BinaryIO:
    """Returns the entry's span of `reader` as a seekable file, which holds no descriptor."""
    buffer_size = 4 << 20 if isinstance(entry.file, S3Path) else 8 << 10
    raw = RangeFile(slice_reader(reader, entry.offset, entry.size), entry.size)
    return io.BufferedReader(raw, buffer_size)


def slice_reader(reader: Reader, start: int, length: int) -> Reader:
    return lambda offset, size: (
        reader(start + offset, min(size, length - offset)) if offset < length else b""
    )


def has_shared_stream(entry: Entry) -> bool:
    layers = entry.layers[:-1] if entry.owns_last_layer else entry.layers
    return any(layer.codec != STORED for layer in layers)


def _open_shared_reader(file: Location, stamp: str, layers: tuple[Layer, ...]) -> Reader:
    if not layers:
        return file.read
    if layers[-1].codec == STORED:
        return open_layer(_open_shared_reader(file, stamp, layers[:-1]), layers[-1])
    with STREAM_LOCK:
        return partial(_read_with_lock, _open_cached_stream(file, stamp, layers))


@lru_cache(4)
def _open_cached_stream(file: Location, stamp: str, layers: tuple[Layer, ...]) -> Reader:
    """Cached for the process, so that each chunk continues where an earlier one ended."""
    return open_layer(_open_shared_reader(file, stamp, layers[:-1]), layers[-1])


def _read_with_lock(reader: Reader, offset: int, size: int) -> bytes:
    with STREAM_LOCK:
        return reader(offset, size)
