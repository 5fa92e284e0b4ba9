"""A path on a local or mounted file system."""

import contextlib
import errno
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from ct2.storage.files import PARTIAL_SUFFIX, FileInfo

if TYPE_CHECKING:
    from ct2.storage import Location


@dataclass(frozen=True, slots=True)
class LocalPath:
    path: str

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> LocalPath:
        return LocalPath(os.path.join(self.path, name))

    def to_uri(self) -> str:
        return f"file://{self.path}"

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def parent(self) -> LocalPath:
        return LocalPath(os.path.dirname(self.path))

    def resolve(self) -> LocalPath:
        return LocalPath(os.path.realpath(self.path))

    def is_directory(self) -> bool:
        return os.path.isdir(self.path)

    def get_info(self) -> FileInfo | None:
        """Returns None unless the path is a regular file."""
        is_file = os.path.isfile(self.path)
        return _build_local_info(self.name, os.stat(self.path)) if is_file else None

    def list_files(
        self, without: tuple[Location, ...] = (), prune: Callable[[str], object] | None = None
    ) -> Iterator[FileInfo]:
        """Yields every file recursively, unsorted. Follows symlinks, and visits a directory once.

        A directory that is unreadable, or for whose relative path `prune` is true, is yielded
        instead of its files, with a trailing slash and size -1.
        """
        visited = {excluded.resolve().path for excluded in without} - {self.resolve().path}
        directories, symlinks = [""] if self.is_directory() else [], list[str]()
        while directories or symlinks:
            prefix = (directories or symlinks).pop()  # symlinks last, so real paths win
            real_path = os.path.realpath(os.path.join(self.path, prefix))
            if real_path in visited:
                continue
            if prefix and prune and prune(prefix):
                yield FileInfo(prefix, -1, "")
                continue
            visited.add(real_path)
            try:
                entries = os.scandir(real_path)
            except PermissionError:
                yield FileInfo(prefix or ".", -1, "")
                continue
            subdirectories = []
            with entries:
                for entry in entries:
                    if entry.is_symlink() and not os.path.exists(entry.path):
                        yield FileInfo(prefix + entry.name, -1, "")
                    elif entry.is_dir():
                        subdirectories.append((entry.name, entry.is_symlink()))
                    elif entry.is_file():
                        with contextlib.suppress(FileNotFoundError):  # another run's temporary file
                            yield _build_local_info(prefix + entry.name, entry.stat())
            for name, is_symlink in sorted(subdirectories):
                (symlinks if is_symlink else directories).append(f"{prefix}{name}/")

    def open(self) -> BinaryIO:
        return open(self.path, "rb")

    def read(self, offset: int = 0, size: int = -1) -> bytes:
        with self.open() as file:
            file.seek(offset)
            return file.read(size)

    def create_temporary_path(self, key: str | None = None) -> Path:
        """Returns a path to write and `commit`.

        It is fixed by `key`, or else by the file name, so a rerun leaves no orphan file.
        """
        name = hashlib.sha256(os.fsencode(self.name if key is None else key)).hexdigest()[:16]
        path = Path(self.path).with_name(f".{name}{PARTIAL_SUFFIX}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        return path

    def commit(self, temporary_path: Path, replace: bool = True) -> None:
        """Moves `temporary_path` here, with its permission bits. After an error, it still exists.

        Without `replace`, raises FileExistsError if this path exists.
        """
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        if replace:
            temporary_path.replace(self.path)
            return
        try:
            os.link(temporary_path, self.path)
        except OSError:
            if os.path.lexists(self.path):
                raise FileExistsError(errno.EEXIST, "File exists", self.path) from None
            temporary_path.replace(self.path)  # exFAT and some SMB shares have no hard links
        else:
            temporary_path.unlink(missing_ok=True)

    def write(self, data: bytes) -> None:
        temporary_path = self.create_temporary_path()
        try:
            temporary_path.write_bytes(data)
            self.commit(temporary_path)
        except OSError as error:
            temporary_path.unlink(missing_ok=True)
            raise OSError(error.errno, error.strerror, self.path) from None

    def delete(self) -> None:
        """Removes the file or directory, if it exists."""
        if self.is_directory():
            shutil.rmtree(self.path)
        else:
            Path(self.path).unlink(missing_ok=True)


def _build_local_info(path: str, stat: os.stat_result) -> FileInfo:
    # Includes ctime, because copy tools restore mtime.
    stamp = f"{stat.st_size:x}-{stat.st_mtime_ns:x}-{stat.st_ctime_ns:x}"
    return FileInfo(path, stat.st_size, stamp)
