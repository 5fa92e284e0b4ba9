"""Reads a compressed stream at any offset, in bounded memory and without a temporary file."""

import bz2
import copy
import lzma
import re
import sys
import zlib
from collections import deque
from collections.abc import Callable
from compression import zstd
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from ct2.data.containers.limits import Budget

# Returns the bytes at (offset, size). It returns fewer at the end of the readable data.
type Reader = Callable[[int, int], bytes]

_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": partial(zlib.decompressobj, 16 + zlib.MAX_WBITS),
    "deflate": partial(zlib.decompressobj, -zlib.MAX_WBITS),
    "bzip2": bz2.BZ2Decompressor,
    "xz": partial(lzma.LZMADecompressor, memlimit=512 << 20),
    "zstd": zstd.ZstdDecompressor,
}
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bzip2>BZh[1-9]1AY&SY)|(?P<xz>\xfd7zXZ\0)|(?P<zstd>\x28\xb5\x2f\xfd)"
)
_BLOCK_BYTES, _INPUT_BYTES, _REQUEST_BYTES = 1 << 20, 64 << 10, 4 << 20
_MAX_BLOCKS, _MAX_CURSORS, _MAX_CHECKPOINTS = 16, 16, 256


def detect_codec(header: bytes) -> str | None:
    return match.lastgroup if (match := _MAGIC.match(header)) else None


class _CorruptDataError(Exception):
    pass


@dataclass
class _Cursor:
    """A decompressor, and its offsets in the compressed and in the decompressed data."""

    codec: str
    decompressor: Any
    input_offset: int = 0
    offset: int = 0

    def clone(self) -> _Cursor:
        return replace(self, decompressor=copy.copy(self.decompressor))

    def decompress(self, source: Reader, size: int) -> bytes:
        """Returns up to `size` bytes, or none at the end of the stream."""
        while True:
            if self.decompressor.eof:  # pigz and bgzip concatenate streams, and tapes pad them
                self.input_offset -= len(self.decompressor.unused_data)
                if not any(source(self.input_offset, 4)):
                    return b""
                self.decompressor = _DECOMPRESSORS[self.codec]()
            # zlib hands back the input that it did not consume. The other codecs buffer it.
            data = getattr(self.decompressor, "unconsumed_tail", b"")
            needs_input = not data and getattr(self.decompressor, "needs_input", True)
            if needs_input:
                data = source(self.input_offset, _INPUT_BYTES)
                self.input_offset += len(data)
            try:
                output = self.decompressor.decompress(data, size)
            except (zlib.error, lzma.LZMAError, zstd.ZstdError, OSError) as error:
                raise _CorruptDataError(f"invalid {self.codec} data: {error}") from None
            if output:
                self.offset += len(output)
                return output
            if needs_input and not data and not self.decompressor.eof:
                raise _CorruptDataError(f"the {self.codec} data ends early")


class DecompressedStream:
    """Decompresses `source` on demand. It is not thread-safe.

    A decompressor only moves forward, so a read continues from the nearest one before its offset.
    Reading in roughly ascending order therefore takes linear time, with any gaps. zlib's state can
    be copied, so it also leaves checkpoints for reading in any order.
    """

    def __init__(self, source: Reader, codec: str, budget: Budget | None = None) -> None:
        self.error = ""  # why the stream ends early, once a read has reached that offset
        self._codec, self._budget, self._size = codec, budget, sys.maxsize
        get_request = lru_cache(4)(lambda index: source(index * _REQUEST_BYTES, _REQUEST_BYTES))
        self._source = partial(_read_blocks, get_request, _REQUEST_BYTES)
        self._blocks: dict[int, bytes] = {}
        self._cursors: deque[_Cursor] = deque(maxlen=_MAX_CURSORS)
        self._checkpoints: list[_Cursor] = []
        self._checkpoint_interval, self._furthest_offset = _BLOCK_BYTES, 0

    def read(self, offset: int, size: int) -> bytes:
        return _read_blocks(self._get_block, _BLOCK_BYTES, offset, size)

    def _get_block(self, index: int) -> bytes:
        start = index * _BLOCK_BYTES
        if start < self._size and index not in self._blocks:
            cursor = self._take_cursor(start)
            if self._advance_cursor(cursor, start + _BLOCK_BYTES):
                self._cursors.append(cursor)
        return self._blocks.get(index, b"")

    def _take_cursor(self, offset: int) -> _Cursor:
        candidates = (c for c in (*self._cursors, *self._checkpoints) if c.offset <= offset)
        cursor = max(candidates, key=lambda cursor: cursor.offset, default=None)
        if cursor is None:
            return _Cursor(self._codec, _DECOMPRESSORS[self._codec]())
        if cursor not in self._cursors:
            return cursor.clone()
        self._cursors.remove(cursor)
        return cursor

    def _advance_cursor(self, cursor: _Cursor, offset: int) -> bool:
        """Returns False if the stream ends before `offset`. The cursor is then unusable."""
        return all(
            self._decompress_block(cursor) for _ in range(cursor.offset, offset, _BLOCK_BYTES)
        )

    def _decompress_block(self, cursor: _Cursor) -> bool:
        """Caches the next block, and returns False if it is the last."""
        start, block = cursor.offset, bytearray()
        if error := self._fill_block(block, cursor, _BLOCK_BYTES):
            # A failed call loses its output, so small steps recover the data before the damage.
            cursor, block = self._take_cursor(start), bytearray()
            self._advance_cursor(cursor, start)
            self.error = self._fill_block(block, cursor, 512) or error
        if is_last := bool(error) or len(block) < _BLOCK_BYTES:
            self._size = start + len(block)
        self._blocks[start // _BLOCK_BYTES] = bytes(block)
        if len(self._blocks) > _MAX_BLOCKS:
            del self._blocks[next(iter(self._blocks))]
        if cursor.offset > self._furthest_offset:
            if self._budget:
                self._budget.charge(len(block))
            self._furthest_offset = cursor.offset
            if not is_last:
                self._add_checkpoint(cursor)
        return not is_last

    def _fill_block(self, block: bytearray, cursor: _Cursor, step: int) -> str:
        """Returns the cause if the data is corrupt."""
        try:
            while size := min(step, _BLOCK_BYTES - len(block)):
                if not (data := cursor.decompress(self._source, size)):
                    break
                block += data
        except _CorruptDataError as error:
            return str(error)
        return ""

    def _add_checkpoint(self, cursor: _Cursor) -> None:
        if self._codec in ("gzip", "deflate") and cursor.offset % self._checkpoint_interval == 0:
            self._checkpoints.append(cursor.clone())
        if len(self._checkpoints) == _MAX_CHECKPOINTS:
            del self._checkpoints[::2]
            self._checkpoint_interval *= 2


def _read_blocks(
    get_block: Callable[[int], bytes], block_size: int, offset: int, size: int
) -> bytes:
    parts, end = [], offset + size
    while offset < end:
        index, start = divmod(offset, block_size)
        if not (part := get_block(index)[start : start + end - offset]):
            break
        parts.append(part)
        offset += len(part)
    return b"".join(parts)
