"""Receipts for the files that ct2 wrote. They identify finished work, and prove ownership.

A receipt is stored before its file is renamed, so a killed run leaves no file without one.
"""

import contextlib
import gzip
import hashlib
import json
import os
import posixpath
import uuid
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, starmap
from typing import Any, NamedTuple

from ct2.data.names import get_collision_key
from ct2.data.spool import Codec, Spool
from ct2.errors import check_format_version
from ct2.storage import Location, get_cache_directory, hash_file, map_concurrently, parse_location

FORMAT_VERSION = 2
STORE_NAME = ".ct2"  # the subdirectory of a destination that holds its receipts
# The values of `Receipt.correction`.
NARROW_RUN, PHOTO_CAPTION = "narrow_run", "photo_caption"
_ROWS_PER_FILE = 20_000  # bounds the memory that writing or reading one file takes


class Receipt(NamedTuple):
    output: str
    job_key: str  # a hash of the model and the options
    source_stamp: str
    source_hash: str  # of the bytes and the caption
    output_hash: str
    output_stamp: str  # set after the rename; it avoids hashing the file again
    uncolorized: list[list[str]]  # name, status and cause; the name is empty outside a shard
    # Version 1 ends here, and stored each receipt as a list.
    content_hash: str  # like `source_hash`, without the caption
    source_id: str = ""
    source_name: str = ""  # without its directory
    selection_id: str = ""
    selection_breadth: int = 1
    correction: str = ""

    @property
    def origin(self) -> str:
        """Identifies the source's location. It is empty in a receipt of version 1."""
        return self.source_id or self.selection_id


def _encode_receipt(receipt: Receipt) -> tuple[Any, ...]:
    if receipt.uncolorized:  # a status may be an enum
        receipt = receipt._replace(uncolorized=[list(map(str, row)) for row in receipt.uncolorized])
    return tuple(receipt)


RECEIPT_CODEC = Codec(_encode_receipt, Receipt._make)
type ReceiptIndex = dict[str, list[Receipt]]


def hash_output(file: Location) -> str:
    return hash_file(file)[:32]


def append_receipts(root: Location, receipts: Iterable[Receipt]) -> None:
    content = {"format_version": FORMAT_VERSION, "receipts": [r._asdict() for r in receipts]}
    data = gzip.compress(json.dumps(content).encode(), 1)
    (root / STORE_NAME / f"{uuid.uuid4().hex}.json.gz").write(data)


def spool_receipts(receipts: Iterable[Receipt]) -> Spool[Receipt]:
    return Spool(RECEIPT_CODEC, receipts, lambda receipt: get_collision_key(receipt.output))


def index_receipts(receipts: Iterable[Receipt]) -> ReceiptIndex:
    index: ReceiptIndex = {}
    for receipt in receipts:
        index.setdefault(receipt.output, []).append(receipt)
    return index


def compact_receipts(root: Location, latest: Spool[Receipt], known: Spool[Receipt]) -> None:
    """Merges the store's files, unless `known` already equals `latest` for its outputs.

    `latest` supersedes the `known` receipts of its outputs. Any other receipt may be from a
    concurrent run, and is kept.
    """
    if not any(_has_changes(*rows) for rows in latest.join(known)):
        return
    store, names = root / STORE_NAME, set[str]()
    stored = spool_receipts(_read_store(store, names))
    others = chain.from_iterable(starmap(_drop_superseded, stored.join(latest, known)))
    chunk, row_count = list[Receipt](), 0
    for receipt in chain(others, latest):
        if row_count >= _ROWS_PER_FILE:
            append_receipts(root, chunk)
            chunk, row_count = [], 0
        chunk.append(receipt)
        row_count += 1 + len(receipt.uncolorized)
    append_receipts(root, chunk)
    deque(map_concurrently(root, _delete_file, (store / name for name in names)), maxlen=0)


def iter_receipts(
    root: Location, list_paths: Callable[[], Iterable[str]], is_full_listing: bool
) -> Iterator[Receipt]:
    """Yields the receipts of the files under `root`, with their paths relative to it.

    Another run may have used a parent or a subdirectory of `root` as its destination. Only the
    subdirectories that lead to the paths of `list_paths` are searched.
    """
    root, marker = root.resolve(), f"/{STORE_NAME}/"
    yield from _read_store(root / STORE_NAME, set())
    if is_full_listing:
        directories = {path.partition(marker)[0] for path in list_paths() if marker in path}
    else:
        directories = _list_directories(list_paths())
    for directory in directories:
        yield from _read_other_store(root / directory / STORE_NAME, add=f"{directory}/")
    prefixes, ancestor, prefix = {root: ""}, root, ""
    while ancestor.parent != ancestor:
        ancestor, prefix = ancestor.parent, f"{ancestor.name}/{prefix}"
        prefixes[ancestor] = prefix
        yield from _read_other_store(ancestor / STORE_NAME, remove=prefix)

    # Version 1 of `ct2 colorize` used the cache, keyed by the path of its `-o` argument.
    cache = parse_location(get_cache_directory() / "receipts")
    if not (keys := {posixpath.dirname(info.path) for info in cache.list_files()}):
        return
    for ancestor, prefix in prefixes.items():
        yield from _read_other_store(cache / _get_cache_key(ancestor), remove=prefix)
    directories = _list_directories(list_paths())
    for path in chain(directories, list_paths()):
        if (key := _get_cache_key(root / path)) not in keys:
            continue
        if path in directories:
            yield from _read_other_store(cache / key, add=f"{path}/")
        else:
            values: dict[str, Any] = {"selection_breadth": 0, "correction": NARROW_RUN}
            yield from (r._replace(output=path, **values) for r in _read_other_store(cache / key))


def _has_changes(latest: list[Receipt], known: list[Receipt]) -> bool:
    index = index_receipts(known)
    return any(index.get(receipt.output) != [receipt] for receipt in latest)


def _drop_superseded(
    stored: list[Receipt], latest: list[Receipt], known: list[Receipt]
) -> Iterator[Receipt]:
    hashes, index = {r.output: r.output_hash for r in latest}, index_receipts(known)
    for receipt in stored:
        if receipt.output not in hashes or not (
            receipt.output_hash == hashes[receipt.output]
            or receipt in index.get(receipt.output, ())
        ):
            yield receipt


def _list_directories(paths: Iterable[str]) -> set[str]:
    directories = set[str]()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in directories:
            directories.add(path)
    return directories


def _get_cache_key(location: Location) -> str:
    return hashlib.sha256(os.fsencode(str(location))).hexdigest()[:32]


def _read_other_store(store: Location, add: str = "", remove: str = "") -> Iterator[Receipt]:
    """Yields the receipts whose output starts with `remove`, with that prefix replaced by `add`."""
    with contextlib.suppress(OSError):  # it may belong to another user
        for receipt in _read_store(store, set()):
            if receipt.output.startswith(remove):
                yield receipt._replace(output=add + receipt.output.removeprefix(remove))


def _read_store(store: Location, read_names: set[str]) -> Iterator[Receipt]:
    """Adds the name of each file that it has read to `read_names`."""
    while True:
        # A file that disappears was merged into a new one by a concurrent run.
        with contextlib.suppress(FileNotFoundError):
            paths = (info.path for info in store.list_files() if info.size > 0)
            names = sorted(p for p in paths if p.endswith(".json.gz") and p not in read_names)
            contents = map_concurrently(store, _read_file, (store / name for name in names))
            for name, data in zip(names, contents, strict=True):
                yield from _parse_file(store / name, data)
                read_names.add(name)
            return


def _read_file(file: Location) -> bytes:
    with contextlib.suppress(PermissionError):
        return file.read()
    return b""


def _parse_file(file: Location, data: bytes) -> list[Receipt]:
    # Ignoring a file is safe: its outputs then count as foreign, and are not replaced.
    with contextlib.suppress(gzip.BadGzipFile, EOFError, ValueError, zlib.error):
        content = json.loads(gzip.decompress(data))
        check_format_version(content["format_version"], FORMAT_VERSION, file)
        if content["format_version"] == 1:
            return [Receipt(*row, content_hash=row[3]) for row in content["receipts"]]  # type: ignore[misc]
        return [Receipt(**row) for row in content["receipts"]]
    return []


def _delete_file(file: Location) -> None:
    with contextlib.suppress(PermissionError, FileNotFoundError):  # another user's, or merged
        file.delete()
