"""The photos that a command selects: their listing, and the identities that receipts store."""

import contextlib
import hashlib
import os
import posixpath
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from ct2.batch.receipts import RECEIPT_CODEC, Receipt, hash_output, index_receipts, iter_receipts
from ct2.data import sources
from ct2.data.entry import Entry, EntryKind
from ct2.data.entry_codec import ENTRY_CODEC
from ct2.data.spool import Spool
from ct2.errors import UsageError
from ct2.storage import Location

OWN_OUTPUT_CAUSE = "an output of ct2"


class Selection(NamedTuple):
    id: str  # a hash of the SOURCE arguments
    breadth: int  # orders selections from narrow to broad; 0 for one named photo
    walks_tree: bool

    @classmethod
    def create(cls, locations: Sequence[Location], entries: Iterable[Entry]) -> Selection:
        _resolve_directory.cache_clear()  # a symlink may have changed since an earlier batch
        files, photo_count, are_named = set(locations), 0, True
        for entry in entries:
            if entry.readable:
                photo_count += 1
                are_named = are_named and not entry.depth and entry.file in files
        are_named = are_named and photo_count > 0
        # Naming photos is narrower than naming a directory that contains only those.
        breadth = photo_count - 1 if are_named else max(1, photo_count)
        walks_tree = not are_named and any(location.is_directory() for location in locations)
        return cls(
            _hash_parts(*(location.resolve() for location in locations)), breadth, walks_tree
        )

    @property
    def is_one_photo(self) -> bool:
        return self.breadth == 0


def list_input_files(source: Location, without: tuple[Location, ...]) -> Collection[Entry]:
    """Like `sources.list_files`, but skips the files in a tree that have a receipt."""
    files = Spool(ENTRY_CODEC, sources.iter_files(source, without))
    if not source.is_directory():
        return files
    receipts = iter_receipts(source, lambda: (entry.name for entry in files), is_full_listing=True)
    if not (by_name := Spool(RECEIPT_CODEC, receipts, attrgetter("output"))):
        return files
    entries = Spool(ENTRY_CODEC)
    for batch, receipt_rows in Spool(ENTRY_CODEC, files, attrgetter("name")).join(by_name):
        index = index_receipts(receipt_rows)
        for entry in batch:
            if entry.name in index and _is_output(entry, index[entry.name]):
                entry = entry._replace(kind=EntryKind.SKIPPED, cause=OWN_OUTPUT_CAUSE)
            entries.insert(entry.file.path, entry)
    if all(entry.kind is EntryKind.SKIPPED for entry in entries):
        raise UsageError(f"{source} contains only outputs of ct2; use their source instead")
    return entries


def compute_source_id(entry: Entry) -> str:
    """Identifies a photo by its location, whichever SOURCE argument it was listed from."""
    member = posixpath.basename(entry.name) if entry.depth else ""
    return _hash_parts(_resolve_directory(entry.file.parent), entry.file.name, member)


def _is_output(entry: Entry, receipts: list[Receipt]) -> bool:
    if any(receipt.output_stamp == entry.stamp for receipt in receipts):
        return True
    with contextlib.suppress(OSError):  # reading it as an input reports the error
        return hash_output(entry.file) in {receipt.output_hash for receipt in receipts}
    return False


@lru_cache(maxsize=1)  # entries are sorted, so neighbors share a directory
def _resolve_directory(directory: Location) -> Location:
    return directory.resolve()


def _hash_parts(*parts: object) -> str:
    return hashlib.sha256(os.fsencode("\0".join(map(str, parts)))).hexdigest()[:16]
