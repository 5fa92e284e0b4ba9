"""The shard stage's first pass: reads the new and changed photos, and builds the manifest."""

from collections.abc import Iterator
from itertools import compress

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ct2.cluster.datasets import map_tables
from ct2.console import track_progress
from ct2.data import manifest
from ct2.data.entry import Entry, EntryKind
from ct2.data.entry_rows import decode_entries, encode_entries
from ct2.data.inspect import inspect_photos
from ct2.data.manifest import REJECTED, SKIPPED
from ct2.data.selection import SelectionRules, retain_val_files, select_photos
from ct2.data.sources import chunk_entries
from ct2.execution.task import StageTask
from ct2.metrics.protocol import VAL5K_PHOTOS

_MAX_PHOTOS_PER_TASK = 512
_VAL_MAX_SIDE = 1 << 16  # validation photos keep their size
_KEY = ["source", "name", "stamp"]
type Entries = dict[str, list[Entry]]  # by source: train or val


def build_manifest(
    task: StageTask,
    entries: Entries,
    previous: pd.DataFrame,
    trained: pd.DataFrame,
    captions: dict[tuple[str, str], str],
) -> tuple[pd.DataFrame, int]:
    """Returns a row for every entry, and the number of photos that had to be read."""
    recipe, settings = task.context.recipe, task.context.recipe.shard
    rules = SelectionRules(
        val_share=None if "val" in entries else recipe.data.val_share,
        min_colorfulness=settings.min_colorfulness,
        min_color_variation=settings.min_color_variation,
        min_hue_spread=settings.min_hue_spread,
        is_captioned=bool(captions),
        needs_color=settings.needs_color,
    )
    unreadable = manifest.to_table(
        {"source": source, "name": entry.name, "stamp": entry.stamp}
        | ({"status": SKIPPED, "cause": entry.cause} if entry.kind is EntryKind.SKIPPED
           else {"status": REJECTED, "cause": f"unreadable: {entry.cause}"})
        for source, group in entries.items()
        for entry in group
        if not entry.readable
    ).to_pandas()  # fmt: skip
    current = pd.concat([_list_readable(source, group) for source, group in entries.items()])
    rows = previous[previous["content"] != ""].merge(current, on=_KEY)
    pending, read_count = current.merge(rows[_KEY], how="left_anti", on=_KEY), 0
    while True:
        read_count += len(pending)
        rows = pd.concat([rows, stage_photos(task, entries, pending)])
        rows = rows.drop_duplicates(_KEY[:2], keep="last")
        if captions:
            names = zip(rows["source"], rows["name"], strict=True)
            rows["captions"] = [captions.get(name, "") for name in names]
        rows = select_photos(rows, rules, trained, previous)
        retain_val_files(rows, VAL5K_PHOTOS)
        # A photo that was rejected before, or whose shard is damaged, has no stored copy.
        pending = rows[manifest.is_stored(rows) & (rows["shard"] == "")]
        if pending.empty:
            break
    return pd.concat([rows, unreadable]).sort_values(_KEY[:2], ignore_index=True), read_count


def stage_photos(task: StageTask, entries: Entries, rows: pd.DataFrame) -> pd.DataFrame:
    """Copies the photos of `rows` into staging files, and returns their new manifest rows."""
    workdir, staging = task.context.workdir, f"shard/{task.fingerprint}/staging"
    max_sides = {"train": task.context.recipe.shard.max_side, "val": _VAL_MAX_SIDE}

    def inspect_table(table: pa.Table) -> pa.Table:
        source, chunk = table["source"][0].as_py(), decode_entries(table.drop_columns("source"))
        return inspect_photos(workdir, staging, source, max_sides[source], chunk)

    def iter_tables() -> Iterator[pa.Table]:
        for source, group in entries.items():
            names = pa.array(rows.loc[rows["source"] == source, "name"], pa.large_string())
            mask = pc.is_in(pa.array([entry.name for entry in group], names.type), names)
            selected = list(compress(group, mask.to_pylist()))
            chunk_size = min(_MAX_PHOTOS_PER_TASK, max(16, len(selected) // 16))
            for chunk in chunk_entries(selected, chunk_size):
                yield encode_entries(chunk).append_column("source", pa.repeat(source, len(chunk)))

    results = [manifest.to_table([])]
    if not rows.empty:
        with track_progress("shard: reading", len(rows)) as advance:
            for table in map_tables(inspect_table, iter_tables()):
                results.append(table)
                advance(len(table))
    return pa.concat_tables(results).to_pandas()


def _list_readable(source: str, entries: list[Entry]) -> pd.DataFrame:
    photos = [entry for entry in entries if entry.readable]
    columns = {"name": [e.name for e in photos], "stamp": [e.stamp for e in photos]}
    return pd.DataFrame(columns | {"source": source}, dtype=str)
