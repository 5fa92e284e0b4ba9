"""What local and S3 paths have in common."""

import errno
import io
from collections.abc import Buffer, Callable
from typing import NamedTuple

PARTIAL_SUFFIX = ".ct2-partial"


class StorageUnavailableError(OSError):
    """The store is overloaded or unreachable, so the same request may succeed later."""


class FileInfo(NamedTuple):
    path: str  # relative to the listed directory
    size: int  # -1 if the file cannot be opened, such as a broken symlink
    stamp: str  # changes whenever the content changes


class RangeFile(io.RawIOBase):
    """A seekable file over `reader(offset, size)`."""

    def __init__(self, reader: Callable[[int, int], bytes], size: int) -> None:
        self._reader, self._size, self._position = reader, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := (0, self._position, self._size)[whence] + offset) < 0:
            raise OSError(errno.EINVAL, f"negative offset {position}")
        self._position = position
        return position

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer)
        data = self._reader(self._position, len(view))
        view[: len(data)] = data
        self._position += len(data)
        return len(data)
