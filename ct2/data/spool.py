"""Collections that need little memory for millions of items."""

import heapq
import marshal
import tempfile
import weakref
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator
from compression import zstd
from functools import cached_property
from itertools import chain
from operator import itemgetter
from typing import IO, Any, NamedTuple

import numpy as np

from ct2.errors import CT2Error

_BUFFER_BYTES, _BLOCK_BYTES = 32 << 20, 256 << 10
_ROW_BYTES = 200  # a buffered row's memory, besides its encoded item
_get_key = itemgetter(0)
type _Row = tuple[Any, bytes]


class Codec[Item](NamedTuple):
    """Converts an item to and from built-in values, which exclude subclasses such as enums."""

    encode: Callable[[Item], Any]
    decode: Callable[[Any], Item]

    def dump(self, item: Item) -> bytes:
        return marshal.dumps(self.encode(item))

    def load(self, data: bytes) -> Item:
        return self.decode(marshal.loads(data, allow_code=False))

    def pack(self, items: Iterable[Item]) -> bytes:
        return _compress(list(map(self.encode, items)))

    def unpack(self, data: bytes) -> list[Item]:
        return list(map(self.decode, _decompress(data)))


class Spool[Item](Collection[Item]):
    """An external merge sort: it iterates by `get_key`, and equal keys in the order of insertion.

    Beyond 32 MB, the items go to an unnamed temporary file, which a killed process cannot leave.
    """

    def __init__(
        self,
        codec: Codec[Item],
        items: Iterable[Item] = (),
        get_key: Callable[[Item], Any] = lambda _: 0,
    ) -> None:
        self._codec, self._get_key = codec, get_key
        self._buffer, self._buffer_bytes, self._count = list[_Row](), 0, 0
        self._runs = list[list[tuple[int, int]]]()  # the offset and size of each run's blocks
        self._last_key: Any = None
        self.extend(items)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Item]:
        return self._decode_rows(self._iter_rows())

    def __contains__(self, item: object) -> bool:
        return any(item == other for other in self)

    def extend(self, items: Iterable[Item]) -> None:
        for item in items:
            self.insert(self._get_key(item), item)

    def insert(self, key: Any, item: Item) -> None:
        data = self._codec.dump(item)
        self._buffer.append((key, data))
        self._buffer_bytes += len(data) + _ROW_BYTES
        self._count += 1
        if self._buffer_bytes > _BUFFER_BYTES:
            self._write_run()

    def join(self, *others: Spool[Any]) -> Iterator[tuple[list[Any], ...]]:
        """Yields batches that split no key, each with the items of `others` under its keys."""
        cursors = [other._iter_rows() for other in others]
        heads = [next(cursor, None) for cursor in cursors]
        for rows in _batch_rows(self._iter_rows(), splits_keys=False):
            keys, last_key, matches = set(map(_get_key, rows)), rows[-1][0], []
            for index, other in enumerate(others):
                matching_rows, head = [], heads[index]
                while head and head[0] <= last_key:
                    if head[0] in keys:
                        matching_rows.append(head)
                    head = next(cursors[index], None)
                heads[index] = head
                matches.append(list(other._decode_rows(matching_rows)))
            yield list(self._decode_rows(rows)), *matches

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(prefix="ct2-")  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def _write_run(self) -> None:
        self._buffer.sort(key=_get_key)
        if not self._runs or self._buffer[0][0] < self._last_key:  # or else it extends the last
            self._runs.append([])
        try:
            for rows in _batch_rows(self._buffer, splits_keys=True):
                self._runs[-1].append((self._file.seek(0, 2), self._file.write(_compress(rows))))
            self._file.flush()
        except OSError as error:
            message = f"cannot write to {tempfile.gettempdir()}: {error.strerror}; set TMPDIR"
            raise CT2Error(message) from None
        self._last_key, self._buffer, self._buffer_bytes = self._buffer[-1][0], [], 0

    def _iter_rows(self) -> Iterator[_Row]:
        if not self._runs:
            self._buffer.sort(key=_get_key)
            return iter(self._buffer)
        if self._buffer:
            self._write_run()
        runs = [chain.from_iterable(map(self._read_block, blocks)) for blocks in self._runs]
        return runs[0] if len(runs) == 1 else heapq.merge(*runs, key=_get_key)

    def _read_block(self, block: tuple[int, int]) -> list[_Row]:
        self._file.seek(block[0])
        return _decompress(self._file.read(block[1]))

    def _decode_rows(self, rows: Iterable[_Row]) -> Iterator[Item]:
        return map(self._codec.load, map(itemgetter(1), rows))


class HashedSet:
    """A set of strings in 8 bytes each. A lookup is a false positive with odds of len / 2**64."""

    def __init__(self, values: Iterable[str]) -> None:
        self._hashes = np.fromiter(map(hash, values), np.int64)
        self._hashes.sort()
        self._view = self._hashes.data  # indexing it is faster than a call to numpy

    def __bool__(self) -> bool:
        return bool(self._hashes.size)

    def __contains__(self, value: str) -> bool:
        index = bisect_left(self._view, hash(value))
        return index < len(self._view) and self._view[index] == hash(value)

    @property
    def has_duplicates(self) -> bool:
        return bool((self._hashes[1:] == self._hashes[:-1]).any())


def _batch_rows(rows: Iterable[_Row], splits_keys: bool) -> Iterator[list[_Row]]:
    batch, size = list[_Row](), 0
    for row in rows:
        if size > _BLOCK_BYTES and (splits_keys or row[0] != batch[-1][0]):
            yield batch
            batch, size = [], 0
        batch.append(row)
        size += len(row[1]) + _ROW_BYTES
    if batch:
        yield batch


def _compress(values: list[Any]) -> bytes:
    return zstd.compress(marshal.dumps(values), 1)


def _decompress(data: bytes) -> list[Any]:
    return marshal.loads(zstd.decompress(data), allow_code=False)
