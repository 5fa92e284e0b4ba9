"""The photos that the workdir's models were trained on, which must stay out of validation."""

import pandas as pd
import pyarrow as pa

from ct2.data import manifest
from ct2.data.splits import HASH_COLUMNS
from ct2.data.tables import read_table, write_table
from ct2.execution.dataset import TRAINED_FILE, ShardedDataset
from ct2.execution.records import Record, list_records
from ct2.storage import Location


def list_trained_results(workdir: Location) -> list[str]:
    """Returns the results of the shard stage that a finished training has used."""
    return sorted({record.upstream["shard"] for record in list_records(workdir, "train")})


def covers_trainings(record: Record, trained_results: list[str]) -> bool:
    """Returns whether the record's validation split excludes the photos of `trained_results`."""
    return {record.result, *record.outputs["trained"]}.issuperset(trained_results)


def read_trained_photos(
    workdir: Location, latest: Record | None, trained_results: list[str]
) -> pd.DataFrame:
    """Returns the photos' HASH_COLUMNS. It reads only the manifests that `latest` has not."""
    photos, unread = manifest.to_table([]).to_pandas()[HASH_COLUMNS], set(trained_results)
    if latest and (path := latest.get_directory(workdir) / TRAINED_FILE).get_info():
        photos = read_table(path).to_pandas()
        unread -= set(latest.outputs["trained"])
    for record in list_records(workdir, "shard") if unread else ():
        if record.result in unread:
            added = ShardedDataset(workdir, record).get_training_hashes()
            photos = _drop_duplicates(pd.concat([photos, added]))
    return photos


def write_trained_photos(directory: Location, photos: pd.DataFrame, rows: pd.DataFrame) -> None:
    """`rows` supplies the perceptual hashes that a manifest of algorithm version 1 lacks."""
    unhashed = photos.loc[photos["perceptual_hash"] == "", ["content"]]
    photos = _drop_duplicates(pd.concat([photos, unhashed.merge(rows[HASH_COLUMNS])]))
    write_table(directory / TRAINED_FILE, pa.Table.from_pandas(photos, preserve_index=False))


def _drop_duplicates(photos: pd.DataFrame) -> pd.DataFrame:
    """Prefers the row that has a perceptual hash."""
    is_unhashed = photos["perceptual_hash"] == ""
    return pd.concat([photos[~is_unhashed], photos[is_unhashed]]).drop_duplicates("content")
