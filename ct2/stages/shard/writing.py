"""The shard stage's second pass: shuffles the staged photos into shards."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa

from ct2.cluster.datasets import map_tables
from ct2.console import track_progress
from ct2.data import manifest, shards
from ct2.errors import CT2Error
from ct2.execution.dataset import STORED_SPLITS
from ct2.execution.fingerprints import hash_values
from ct2.execution.task import StageTask
from ct2.stages.shard.reading import Entries, stage_photos


def write_new_shards(task: StageTask, rows: pd.DataFrame, reused: set[str]) -> dict[str, int]:
    """Writes the stored photos outside `reused` shards, updates `rows`, and returns the sizes."""
    groups, shard_size = dict[str, pd.DataFrame](), task.context.recipe.shard.photos_per_shard
    for split in STORED_SPLITS:
        photos = manifest.get_kept_rows(rows, split)
        assigned = manifest.assign_shards(photos[~photos["shard"].isin(reused)], shard_size)
        for index, group in enumerate(assigned):
            groups[f"shard/{task.fingerprint}/{split}-{index:05d}.tar"] = group
    written = _write_shards(task, groups)
    names, offsets = np.full(len(rows), None), rows["offset"].to_numpy(copy=True)
    for name, group in groups.items():
        names[group.index], offsets[group.index] = name, written[name]["offsets"]
    # Assigned once, because each change to a string column copies it.
    rows["shard"], rows["offset"] = pd.Series(names, dtype=str).fillna(rows["shard"]), offsets
    span_defaults = {column: manifest.COLUMN_DEFAULTS[column] for column in shards.Span._fields}
    rows.loc[~manifest.is_stored(rows), list(span_defaults)] = list(span_defaults.values())
    return {name: written[name]["size"] for name in groups}


def repair_shards(task: StageTask, entries: Entries, rows: pd.DataFrame) -> None:
    """Rewrites the shards of `rows` with the same bytes."""
    rows, key = rows.sort_values("offset"), ["source", "name", "content", "crc"]
    targets = rows[[*key, "shard", "captions"]].rename(columns={"shard": "target"})
    staged = targets.merge(stage_photos(task, entries, rows).drop(columns="captions"), on=key)
    if len(staged) != len(rows):
        raise CT2Error(f"the damaged shards cannot be reproduced; delete {task.directory.parent}")
    _write_shards(task, {str(name): group for name, group in staged.groupby("target")})
    (task.directory / "staging").delete()


def _write_shards(task: StageTask, groups: dict[str, pd.DataFrame]) -> dict[str, dict]:
    """Returns each shard's `size`, and the `offsets` of its photos."""
    workdir, staging = task.context.workdir, task.directory / "staging"

    def write_table(table: pa.Table) -> pa.Table:
        name, members = table["target"][0].as_py(), manifest.get_members(table.to_pandas())
        marker = staging / f"{hash_values(name, members)}.json"  # lets a rerun skip this shard
        offsets, size = json.loads(marker.read()) if marker.get_info() else (None, 0)
        if offsets is None or shards.find_damaged_shards(workdir, {name: size}):
            offsets, size = shards.write_shard(workdir, name, members)
            marker.write(json.dumps([offsets, size]).encode())
        return pa.table({"name": [name], "offsets": [offsets], "size": [size]})

    frames = (group.assign(target=name) for name, group in groups.items())
    results, tables = dict[str, dict](), map(pa.Table.from_pandas, frames)
    with track_progress("shard: writing", len(groups)) as advance:
        for table in map_tables(write_table, tables):
            results |= {row["name"]: row for row in table.to_pylist()}
            advance(1)
    return results
