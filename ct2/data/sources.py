"""Lists and reads the photos of a source: a directory tree, or tar, zip and Parquet files."""

import fnmatch
import hashlib
import os
import re
import sys
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import batched, chain, groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

from ct2.data.containers import content
from ct2.data.containers.listing import iter_members
from ct2.data.containers.parquet import read_parquet_images
from ct2.data.entry import (
    CONTAINER_KINDS,
    NOT_A_PHOTO,
    SNAPSHOT_DIRECTORY,
    Entry,
    EntryKind,
    classify_name,
    sanitize_name,
)
from ct2.data.entry_codec import ENTRY_CODEC
from ct2.data.names import deduplicate_names, get_collision_key
from ct2.data.spool import Codec, HashedSet, Spool
from ct2.errors import PhotoError, UsageError
from ct2.hardware import pause_gc
from ct2.images.formats import MAX_FILE_BYTES
from ct2.storage import FileInfo, LocalPath, Location, map_concurrently

UNREADABLE_PREFIX = "cannot be read"  # of a cause that lies in the storage, not in the content
_UNREADABLE = f"{UNREADABLE_PREFIX}: a broken link, or no permission"
_EXTERNAL_LINK = "a symlinked directory that leads out of the source"
# Maps container entries to their member lists, in order: locally, or on a cluster.
MemberLister = Callable[[list[Entry]], Iterable[Iterable[Entry]]]
_list_locally: MemberLister = partial(map, iter_members)


@pause_gc()
def list_files(source: Location, without: tuple[Location, ...] = ()) -> list[Entry]:
    return list(iter_files(source, without))


def iter_files(source: Location, without: tuple[Location, ...] = ()) -> Iterator[Entry]:
    """Yields the files of `source`, sorted by path, without expanding containers."""
    if info := source.get_info():
        # An explicitly named file is decoded regardless of its suffix.
        kind, _ = classify_name(info.path)
        if kind not in CONTAINER_KINDS:
            kind = EntryKind.PHOTO
        name = sanitize_name(info.path) if kind is EntryKind.PHOTO else ""
        yield Entry(name, source, info.stamp, 0, info.size, kind)
        return
    if source.is_directory():
        root, infos = source, _walk_tree(source, without)
    elif is_pattern(source):
        root, infos = source.parent, _match_pattern(source)
    else:
        raise UsageError(f"{source} does not exist")
    has_input, hint = False, ""
    for info in Spool(Codec(tuple, FileInfo._make), infos, attrgetter("path")):
        yield (entry := _build_entry(root, info))
        has_input = has_input or entry.kind is not EntryKind.SKIPPED
        if not hint and entry.cause == _EXTERNAL_LINK:
            hint = f"; {entry.name} is skipped as {_EXTERNAL_LINK}"
    if not has_input:
        raise UsageError(f"{source} contains no photos{hint}")


def is_pattern(source: Location) -> bool:
    return bool(re.search(r"[*{\[]", source.name))


def fingerprint_entries(entries: Iterable[Entry]) -> str:
    """Returns a hash of the name, stamp and caption of every entry that is not skipped."""
    digest = hashlib.sha256()
    for entry in entries:
        if entry.kind is not EntryKind.SKIPPED:
            digest.update(f"{entry.name}\0{entry.stamp}\0{entry.caption!a}".encode())
    return digest.hexdigest()[:16]


def expand_containers(
    entries: list[Entry], list_all_members: MemberLister = _list_locally
) -> list[Entry]:
    """Like `spool_members`, in memory."""
    return list(spool_members(entries, list_all_members))


def spool_members(
    entries: Collection[Entry], list_all_members: MemberLister = _list_locally
) -> Collection[Entry]:
    """Recursively replaces containers with their members, and deduplicates the names."""
    while containers := Spool(ENTRY_CODEC, (entry for entry in entries if entry.is_container)):
        batches = map(list, batched(containers, 4096, strict=False))
        listings = chain.from_iterable(map(list_all_members, batches))
        entries = Spool(ENTRY_CODEC, _replace_containers(entries, listings))
    if HashedSet(entry.name for entry in entries).has_duplicates:
        return Spool(ENTRY_CODEC, _rename_duplicates(entries))
    return entries


def chunk_entries(
    entries: Iterable[Entry], count: int, size: int = 256 << 20
) -> Iterator[list[Entry]]:
    """Yields chunks of up to `count` entries or `size` bytes, but never splits a row group."""
    chunk, total_bytes = list[Entry](), 0
    for entry in entries:
        in_group = chunk and entry.row is not None and entry.holder == chunk[-1].holder
        if chunk and not in_group and (len(chunk) >= count or total_bytes + entry.size > size):
            yield chunk
            chunk, total_bytes = [], 0
        chunk.append(entry)
        total_bytes += entry.size
    if chunk:
        yield chunk


def read_entries(entries: Iterable[Entry]) -> Iterator[bytes | PhotoError]:
    """Yields each entry's bytes, or a PhotoError if it cannot be read.

    For linear time in a compressed tar, pass its members in their listed order, also across calls.
    """

    def get_key(entry: Entry) -> object:
        return content.has_shared_stream(entry) if entry.row is None else entry.holder

    for _, group in groupby(entries, get_key):
        batch = list(group)
        if batch[0].row is not None:
            yield from read_parquet_images(batch)
        elif content.has_shared_stream(batch[0]):
            for chunk in chunk_entries(batch, sys.maxsize):
                with content.STREAM_LOCK:
                    results = list(map(_read_entry, chunk))
                yield from results
        else:
            yield from map_concurrently(batch[0].file, _read_entry, batch)


def _read_entry(entry: Entry) -> bytes | PhotoError:
    try:
        if entry.size > 256 << 20:
            check_header(entry)
        data = content.open_reader(entry)(entry.offset, entry.size)
    except (FileNotFoundError, PermissionError) as error:
        return PhotoError(f"{UNREADABLE_PREFIX}: {error.strerror or 'file not found'}")
    except PhotoError as error:
        return error
    if entry.crc is not None and (zlib.crc32(data), len(data)) != (entry.crc, entry.size):
        return PhotoError("the zip member is damaged: its CRC does not match")
    if len(data) != entry.size:
        return PhotoError(f"{UNREADABLE_PREFIX}: expected {entry.size} bytes, read {len(data)}")
    return data


def check_header(entry: Entry) -> None:
    """Raises PhotoError for an invalid header or an oversized file, without loading the file."""
    from ct2.images.read import Photo

    if entry.row is None:
        is_member = entry.offset or entry.layers
        with (
            content.open_file(content.open_reader(entry), entry)
            if is_member
            else entry.file.open() as file
        ):
            Photo(file)
    if entry.size > MAX_FILE_BYTES:
        raise PhotoError(f"too large: {entry.size:,} bytes, limit {MAX_FILE_BYTES >> 30} GB")


def _replace_containers(
    entries: Iterable[Entry], listings: Iterator[Iterable[Entry]]
) -> Iterator[Entry]:
    for entry in entries:
        yield from next(listings) if entry.is_container else (entry,)
    next(listings, None)  # lets the lister finish


def _rename_duplicates(entries: Collection[Entry]) -> Iterator[Entry]:
    rows = ((bool(entry.layers), index, entry.name) for index, entry in enumerate(entries))
    groups = Spool[Any](Codec(tuple, tuple), rows, lambda row: get_collision_key(row[2]))
    names = Spool[str](Codec(str, str))
    for (batch,) in groups.join():
        # Members of zips and compressed tars come last: `a.zip` must not rename the photos in `a/`.
        batch.sort()
        for row, name in zip(batch, deduplicate_names([row[2] for row in batch]), strict=True):
            names.insert(row[1], name)
    for entry, name in zip(entries, names, strict=True):
        yield entry if name == entry.name else entry._replace(name=name, original_name=entry.name)


def _walk_tree(root: Location, without: tuple[Location, ...]) -> Iterable[FileInfo]:
    if not isinstance(root, LocalPath):
        return root.list_files(without)

    def is_pruned(path: str) -> bool:  # each snapshot is as large as the whole tree
        return bool(SNAPSHOT_DIRECTORY.search(f"/{path}")) or _leaves_tree(root, path)

    return root.list_files(without, is_pruned)


def _leaves_tree(root: Location, path: str) -> bool:
    if not os.path.islink((root / path.rstrip("/")).path):
        return False
    return not Path((root / path).resolve().path).is_relative_to(root.resolve().path)


def _build_entry(root: Location, info: FileInfo) -> Entry:
    name = sanitize_name(info.path)
    kind, cause = classify_name(name)
    # A directory may have any suffix, so only a file name in it tells whether it is skipped.
    is_directory = info.path.endswith("/")
    if is_directory:
        kind, cause = classify_name(f"{name}/_")
    if info.size < 0 and kind is not EntryKind.SKIPPED:
        is_input = is_directory or kind is not EntryKind.UNNAMED
        kind = EntryKind.BROKEN if is_input else EntryKind.SKIPPED
        cause = _UNREADABLE
        if is_directory and _leaves_tree(root, info.path):
            kind, cause = EntryKind.SKIPPED, _EXTERNAL_LINK
    elif info.size < 0 and cause == NOT_A_PHOTO:  # so that it is not read as a caption
        cause = _UNREADABLE
    return Entry(name, root / info.path, info.stamp, 0, max(info.size, 0), kind, cause)


def _match_pattern(pattern: Location) -> list[FileInfo]:
    """Expands a glob or WebDataset's `train-{000..012}.tar` in the last path component."""
    from braceexpand import braceexpand

    names = list(braceexpand(pattern.name))
    regex = re.compile("|".join(map(fnmatch.translate, names)))
    matches = [f for f in pattern.parent.list_files() if "/" not in f.path and regex.match(f.path)]
    if not matches:
        raise UsageError(f"no file matches {pattern}")
    literal_names = {name for name in names if not re.search(r"[*?\[]", name)}
    if missing := literal_names - {info.path for info in matches}:
        raise UsageError(f"{pattern.parent / min(missing)} does not exist")
    return matches
