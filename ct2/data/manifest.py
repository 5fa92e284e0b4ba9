"""The manifest: one row per source file, with its shard or the cause of its exclusion."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ct2.data.shards import Member, Span
from ct2.data.tables import read_table, write_table
from ct2.storage import Location

KEPT, REJECTED, SKIPPED = "kept", "rejected", "skipped"
# The split of a photo that is rejected from validation, but stored for the val5k protocol.
VAL5K_SPLIT = "val5k"
# Every column, with its default value.
COLUMN_DEFAULTS: dict[str, Any] = {
    "source": "",  # the recipe key that listed the file: train or val
    "name": "",
    "stamp": "",
    "status": "",
    "cause": "",
    "split": "",
    "content": "",
    "perceptual_hash": "",
    "group": "",  # the content of one photo among its near-duplicates
    "colorfulness": 0.0,
    "color_variation": 0.0,
    "hue_spread": 0.0,
    "width": 0,
    "height": 0,
    "pages": 0,
    "captions": "",  # JSON: the text, object-color pairs and pair origin of each caption
    "shard": "",
    "offset": 0,
    "size": 0,
    "crc": 0,
}
SCHEMA = pa.Table.from_pylist([COLUMN_DEFAULTS]).schema
MEMBER_COLUMNS = [*Member._fields[:-1], *Span._fields]  # required by `get_members`
_TARGET_SHARD_BYTES = 256 << 20


def to_table(rows: Iterable[dict[str, Any]]) -> pa.Table:
    return pa.Table.from_pylist([COLUMN_DEFAULTS | row for row in rows], SCHEMA)


def read_manifest(location: Location) -> pd.DataFrame:
    """A column that an earlier release did not write gets its default value."""
    rows = read_table(location).to_pandas()
    return rows.assign(**{k: value for k, value in COLUMN_DEFAULTS.items() if k not in rows})


def write_manifest(location: Location, rows: pd.DataFrame) -> None:
    write_table(location, pa.Table.from_pandas(rows, SCHEMA, preserve_index=False).combine_chunks())


def is_stored(rows: pd.DataFrame) -> pd.Series:
    """Returns whether each row's photo belongs in a shard."""
    return (rows["status"] == KEPT) | (rows["split"] == VAL5K_SPLIT)


def get_kept_rows(rows: pd.DataFrame, split: str) -> pd.DataFrame:
    """Returns the MEMBER_COLUMNS of the stored photos in `split`."""
    return rows.loc[is_stored(rows) & (rows["split"] == split), MEMBER_COLUMNS]


def get_members(rows: pd.DataFrame) -> list[Member]:
    spans = map(Span, *(rows[key].tolist() for key in Span._fields), strict=False)
    columns = (rows[key].tolist() for key in Member._fields[:-1])
    return list(map(Member, *columns, spans, strict=True))


def compute_digest(rows: pd.DataFrame) -> str:
    """Hashes the content and captions of `rows`, independently of their order and shards."""
    ordered, digest = rows[["content", "captions", "crc"]].sort_values("content"), hashlib.sha256()
    for start in range(0, len(ordered), 1 << 16):
        chunk = ordered.iloc[start : start + (1 << 16)]
        digest.update((chunk["content"] + chunk["captions"]).str.cat().encode())
    digest.update(ordered["crc"].to_numpy(np.int64).tobytes())
    return digest.hexdigest()[:16]


def find_reusable_shards(rows: pd.DataFrame, previous_rows: pd.DataFrame) -> set[str]:
    """Returns the previous shards whose photos are all still stored, with the same name and split."""
    keys = ["split", "name", "content", "crc", "captions"]
    merged = previous_rows[is_stored(previous_rows)].merge(
        rows.loc[is_stored(rows), keys], how="left", on=keys, indicator=True
    )
    return set(merged["shard"]) - set(merged.loc[merged["_merge"] != "both", "shard"])


def assign_shards(rows: pd.DataFrame, per_shard: int) -> list[pd.DataFrame]:
    """Shuffles `rows` into shards, ordered by content hash so that no seed is needed."""
    # The first 8 hex digits determine the split, so sort by the remaining ones.
    rows = rows.sort_values("content", key=lambda content: content.str[8:])
    total_bytes = int(rows["size"].sum())
    shard_count = max(-(-len(rows) // per_shard), -(-total_bytes // _TARGET_SHARD_BYTES))
    parts = np.array_split(np.arange(len(rows)), min(shard_count, len(rows))) if len(rows) else []
    return [rows.iloc[part[0] : part[-1] + 1] for part in parts]  # slices avoid a copy
