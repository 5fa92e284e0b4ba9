"""Lists the members of a zip file, also of one that has lost its central directory."""

import re
import stat
import struct
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

from ct2.data.containers.limits import MEMBER_BYTES, Budget, ExpansionError
from ct2.data.containers.members import SPECIAL_FILE, build_member, mark_entry
from ct2.data.entry import STORED, Entry, EntryKind, Layer

_MAGIC = b"PK\3\4"
_CODECS = {
    zipfile.ZIP_STORED: STORED,
    zipfile.ZIP_DEFLATED: "deflate",
    zipfile.ZIP_BZIP2: "bzip2",
    zipfile.ZIP_ZSTANDARD: "zstd",
}
_ENCRYPTED_FLAG, _DESCRIPTOR_FLAG, _UTF8_FLAG = 1, 1 << 3, 1 << 11
# The magic, flags, method, CRC, compressed size, size, name length and extra field length.
_LOCAL_HEADER = struct.Struct("<4s2xHH4xIIIHH")
_ZIP64_SIZE, _SEARCH_BYTES = 0xFFFFFFFF, 64 << 10


def iter_zip_members(container: Entry, file: BinaryIO, budget: Budget) -> Iterator[Entry]:
    """Yields every whole member, and then raises ValueError if the directory is unreadable."""
    try:
        infos, problem = _read_directory(file), None
    except zipfile.BadZipFile, NotImplementedError, OSError, ValueError, OverflowError:
        infos, problem = _scan_local_headers(file), ValueError("its central directory is missing")
    for info in infos:
        budget.charge(MEMBER_BYTES)
        if not info.filename.endswith(("/", "\\")):
            yield _build_entry(container, file, budget, info)
    if problem:
        raise problem


def _read_directory(file: BinaryIO) -> Iterator[zipfile.ZipInfo]:
    starts_with_member = file.read(4) == _MAGIC
    infos = sorted(zipfile.ZipFile(file).infolist(), key=lambda info: info.header_offset)
    if starts_with_member and (not infos or infos[0].header_offset != 0):
        raise zipfile.BadZipFile  # after a cut, zipfile finds the directory of a nested zip
    return iter(infos)


def _build_entry(container: Entry, file: BinaryIO, budget: Budget, info: zipfile.ZipInfo) -> Entry:
    name = info.filename
    if not info.flag_bits & _UTF8_FLAG:  # macOS and Linux write UTF-8 without setting the flag
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    entry = build_member(container, name, 0, 0)
    if stat.S_ISLNK(info.external_attr >> 16):
        return mark_entry(entry, EntryKind.SKIPPED, SPECIAL_FILE)
    if info.flag_bits & _ENCRYPTED_FLAG:
        cause = "the zip member is encrypted; unpack it with its password"
    elif info.compress_type not in _CODECS:
        cause = f"zip compression method {info.compress_type} is not supported; unpack the file"
    elif (offset := _find_data(file, info, container.size)) is None:
        cause = "the zip member's header is damaged"
    elif info.file_size > budget.remaining:
        cause = str(ExpansionError())
    else:
        budget.charge(0 if entry.is_container else info.file_size)  # a container charges itself
        layer = Layer(_CODECS[info.compress_type], container.offset + offset, info.compress_size)
        return entry._replace(size=info.file_size, layers=(*entry.layers, layer), crc=info.CRC)
    is_input = entry.kind is not EntryKind.SKIPPED
    return mark_entry(entry, EntryKind.BROKEN if is_input else entry.kind, cause)


def _find_data(file: BinaryIO, info: zipfile.ZipInfo, file_size: int) -> int | None:
    """Returns the offset of the member's data, or None if its local header is invalid."""
    if not 0 <= info.header_offset <= file_size - _LOCAL_HEADER.size - info.compress_size:
        return None
    file.seek(info.header_offset)
    magic, *_, name_length, extra_length = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    return file.tell() + name_length + extra_length if magic == _MAGIC else None


def _scan_local_headers(file: BinaryIO) -> Iterator[zipfile.ZipInfo]:
    """Yields the members from the start of the file, up to the first one that is not whole."""
    offset = file.seek(0)
    while len(header := file.read(_LOCAL_HEADER.size)) == _LOCAL_HEADER.size:
        magic, flags, method, crc, compressed_size, size, *lengths = _LOCAL_HEADER.unpack(header)
        if magic != _MAGIC:
            return
        name, zip64_sizes = file.read(lengths[0]), _find_zip64_field(file.read(lengths[1]))
        start, trailer_size = file.tell(), 0
        if flags & _DESCRIPTOR_FLAG:
            layout = struct.Struct("<4xIQQ" if zip64_sizes else "<4xIII")
            if not (descriptor := _find_descriptor(file, layout)):
                return
            (crc, compressed_size, size), trailer_size = descriptor, layout.size
        elif _ZIP64_SIZE in (size, compressed_size) and len(zip64_sizes) >= 16:
            size, compressed_size = struct.unpack_from("<QQ", zip64_sizes)
        file.seek(start + compressed_size - 1)
        if not file.read(1):
            return
        encoding = "utf-8" if flags & _UTF8_FLAG else "cp437"
        info = zipfile.ZipInfo(name.decode(encoding, "surrogateescape"))
        info.header_offset, info.flag_bits, info.compress_type = offset, flags, method
        info.CRC, info.compress_size, info.file_size = crc, compressed_size, size
        yield info
        offset = file.seek(start + compressed_size + trailer_size)


def _find_zip64_field(extra: bytes) -> bytes:
    while len(extra) >= 4:
        tag, size = struct.unpack_from("<HH", extra)
        if tag == 1:
            return extra[4 : 4 + size]
        extra = extra[4 + size :]
    return b""


def _find_descriptor(file: BinaryIO, layout: struct.Struct) -> tuple[int, ...] | None:
    """Returns the CRC and the sizes that a streaming writer puts after a member's data."""
    start, distance = file.tell(), 0
    while len(window := file.read(_SEARCH_BYTES + layout.size)) >= layout.size:
        for match in re.finditer(rb"PK\x07\x08", window[: len(window) - layout.size + 4]):
            fields = layout.unpack_from(window, match.start())
            if fields[1] == distance + match.start():
                return fields
        distance += _SEARCH_BYTES
        file.seek(start + distance)
    return None
