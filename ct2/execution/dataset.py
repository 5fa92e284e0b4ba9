"""The output of the shard stage, as the later stages read it."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import pandas as pd

from ct2.data import manifest, shards
from ct2.data.captioned import get_first_caption
from ct2.data.entry import Entry, EntryKind
from ct2.data.splits import HASH_COLUMNS
from ct2.execution.records import Record
from ct2.storage import Location

if TYPE_CHECKING:
    from ct2.tracking.runs import StageRun

MANIFEST_FILE = "manifest.parquet"
TRAINED_FILE = "trained-photos.parquet"
DEMO_DESCRIPTION = "the photos that scikit-image ships"
SPLITS = ("train", "val")
STORED_SPLITS = (*SPLITS, manifest.VAL5K_SPLIT)


@dataclass(frozen=True)
class ShardedDataset:
    workdir: Location
    record: Record

    @cached_property
    def rows(self) -> pd.DataFrame:
        return manifest.read_manifest(self.record.get_directory(self.workdir) / MANIFEST_FILE)

    def get_split(self, split: str) -> pd.DataFrame:
        """Returns the split's rows, after checking the sizes of its shards."""
        rows, sizes = manifest.get_kept_rows(self.rows, split), self.record.outputs["shards"]
        shards.check_shards(self.workdir, {shard: sizes[shard] for shard in rows["shard"].unique()})
        return rows

    def get_training_hashes(self) -> pd.DataFrame:
        """Returns the HASH_COLUMNS of the training photos, whose shards need not exist."""
        return self.rows.loc[manifest.get_kept_rows(self.rows, "train").index, HASH_COLUMNS]

    def get_val_files(self) -> pd.DataFrame:
        """Returns a row for each validation file, for val5k, which excludes no decodable file."""
        splits = ["val", manifest.VAL5K_SPLIT]
        files = self.rows.loc[self.rows["split"].isin(splits), ["name", "content"]]
        stored = pd.concat(map(self.get_split, splits))
        return files.merge(stored.drop(columns="name"), on="content")

    def build_entries(self, rows: pd.DataFrame) -> list[Entry]:
        return [
            Entry(
                name, self.workdir / shard, content, offset, size, EntryKind.PHOTO, caption=caption
            )
            for content, name, captions, (shard, offset, size, _) in manifest.get_members(rows)
            for caption in [get_first_caption(captions)]
        ]

    def describe_source(self, split: str) -> str:
        train, val = (self.record.settings[f"data.{name}"] for name in SPLITS)
        if split == "val" and val:
            return val
        return f"{train or DEMO_DESCRIPTION}{' (held out)' if split == 'val' else ''}"

    def log_splits(self, run: StageRun, *splits: str) -> None:
        uri = str(self.record.get_directory(self.workdir) / MANIFEST_FILE)
        for split in splits:
            summary = self.record.outputs[split]
            run.log_dataset(split, summary["digest"], uri, summary["photos"])
