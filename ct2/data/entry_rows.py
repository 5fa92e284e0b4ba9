"""Converts entries to and from Arrow tables, which is how they pass through Ray Data."""

from collections.abc import Iterable, Iterator
from itertools import batched

import pyarrow as pa

from ct2.data.entry import Entry
from ct2.data.entry_codec import ENTRY_CODEC


def encode_entries(entries: list[Entry]) -> pa.Table:
    """Returns one row per entry."""
    return pa.table({"entry": pa.array(map(ENTRY_CODEC.dump, entries), pa.binary())})


def decode_entries(table: pa.Table) -> list[Entry]:
    return list(map(ENTRY_CODEC.load, table["entry"].to_pylist()))


def pack_entries(entries: Iterable[Entry]) -> pa.Table:
    """Returns one compressed row, which Ray Data does not split, however many the entries are."""
    blocks = list(map(ENTRY_CODEC.pack, batched(entries, 4096, strict=False)))
    return pa.table({"blocks": pa.array([blocks], pa.large_list(pa.large_binary()))})


def unpack_entries(table: pa.Table) -> Iterator[Entry]:
    for block in table["blocks"][0].values:
        yield from ENTRY_CODEC.unpack(block.as_py())
