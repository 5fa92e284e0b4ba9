"""Makes a local output readable by no one who cannot read its sources."""

import contextlib
import os
import stat
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

from ct2.storage import LocalPath, Location

_GROUP, _OTHER = stat.S_IRWXG, stat.S_IRWXO


def restrict_permissions(path: Path, sources: Iterable[Location]) -> None:
    """Removes the group and other permissions of `path` that a local source does not grant."""
    status, is_exposed = path.stat(), not _list_private_directories(path)
    mode, group = stat.S_IMODE(status.st_mode), status.st_gid
    for source, _ in groupby(source.path for source in sources if isinstance(source, LocalPath)):
        with contextlib.suppress(FileNotFoundError):
            allowed, source_group = _get_access(Path(source), is_exposed)
            if group != source_group and allowed >> 3 & _OTHER != allowed & _OTHER:
                group, allowed = _adopt_group(path, group, status.st_gid, source_group, allowed)
            mode &= allowed | stat.S_IRWXU
    if mode != stat.S_IMODE(status.st_mode):
        with contextlib.suppress(PermissionError):  # FAT and some network shares have no modes
            path.chmod(mode)


def is_more_private(source: Location, reference: Location) -> bool:
    """True if the group or others cannot read the local `source`, but can read `reference`."""
    if not isinstance(source, LocalPath):
        return False
    readers, is_exposed = stat.S_IRGRP | stat.S_IROTH, False
    if isinstance(reference, LocalPath):
        readers &= os.stat(reference.path).st_mode
        is_exposed = not _list_private_directories(Path(reference.path))
    return bool(readers & ~_get_access(Path(source.path), is_exposed)[0])


def _adopt_group(
    path: Path, group: int, initial_group: int, source_group: int, allowed: int
) -> tuple[int, int]:
    """Gives `path` the source's group if possible. Otherwise, group and others are treated alike."""
    if group == initial_group:
        with contextlib.suppress(OSError):
            os.chown(path, -1, source_group)
            return source_group, allowed
    common = allowed >> 3 & allowed & _OTHER
    return group, common << 3 | common


def _get_access(source: Path, checks_directories: bool) -> tuple[int, int]:
    """Returns the effective mode of `source`, and its group."""
    status = source.stat()
    mode = status.st_mode
    for directory in _list_private_directories(source) if checks_directories else ():
        admits_group = directory.st_mode & stat.S_IXGRP and directory.st_gid == status.st_gid
        mode &= ~_OTHER if admits_group else ~(_OTHER | _GROUP)
    return mode, status.st_gid


def _list_private_directories(path: Path) -> list[os.stat_result]:
    """Returns the ancestors of `path` that other users cannot enter."""
    statuses = (directory.stat() for directory in path.resolve().parents)
    return [status for status in statuses if not status.st_mode & stat.S_IXOTH]
