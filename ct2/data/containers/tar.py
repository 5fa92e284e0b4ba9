"""Lists the members of an uncompressed tar stream."""

import tarfile
from collections.abc import Iterator
from contextlib import suppress
from tarfile import BLOCKSIZE
from typing import BinaryIO

from ct2.data.containers.limits import MEMBER_BYTES, Budget
from ct2.data.containers.members import SPECIAL_FILE, build_member, mark_entry
from ct2.data.entry import Entry, EntryKind

_MAX_HEADER_BYTES = 16 << 20
_HEADER_TYPES = b"LKxXg"  # long names and pax attributes


class _TarInfo(tarfile.TarInfo):
    def _proc_member(self, tar: tarfile.TarFile) -> tarfile.TarInfo:  # tarfile's subclass hook
        if self.type in _HEADER_TYPES and self.size > _MAX_HEADER_BYTES:  # it is read into memory
            raise ValueError(f"it has a header of {self.size:,} bytes")
        return super()._proc_member(tar)  # type: ignore[misc]


def iter_tar_members(container: Entry, file: BinaryIO, budget: Budget) -> Iterator[Entry]:
    """Yields every whole member, and then raises ValueError if the tar is cut or damaged."""
    problem = ""
    while True:
        offset = file.tell()
        with suppress(tarfile.ReadError):  # as on most damage, tarfile then stops at `offset`
            tar = tarfile.TarFile(fileobj=file, encoding="utf-8", tarinfo=_TarInfo, stream=True)
            for member in iter(tar.next, None):
                offset = tar.offset
                budget.charge(MEMBER_BYTES)
                if member.isdir():
                    continue
                span = container.offset + member.offset_data, member.size
                entry = build_member(container, member.name, *span)
                if member.issparse() or not member.isfile():
                    entry = mark_entry(entry._replace(size=0), EntryKind.SKIPPED, SPECIAL_FILE)
                elif member.size:
                    budget.check(member.size if container.layers else 0)
                    file.seek(min(member.offset_data + member.size - 1, container.size))
                    if not file.read(1):
                        raise ValueError(f"it ends inside {member.name}")
                yield entry
        file.seek(offset)
        if len(marker := file.read(BLOCKSIZE)) < BLOCKSIZE:
            raise ValueError(problem or "its end marker is missing")
        has_more = _seek_next_header(file)  # a zeroed header looks like the end marker
        if has_more or any(marker):
            problem = problem or f"the header at byte {offset:,} is invalid"
        if not has_more:
            break
    if problem:
        raise ValueError(problem)


def _seek_next_header(file: BinaryIO) -> bool:
    while block := file.read(BLOCKSIZE):
        if block.startswith(b"ustar", 257):
            file.seek(-len(block), 1)
            return True
    return False
