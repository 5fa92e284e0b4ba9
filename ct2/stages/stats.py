"""Stage 2: counts each shard's colors, and derives the prior and the masks from their sum."""

import io
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa

from ct2.color.prior import ColorPrior
from ct2.console import print_message, track_progress
from ct2.data import manifest
from ct2.data.shards import read_spans
from ct2.execution.context import StageContext
from ct2.execution.dataset import SPLITS, ShardedDataset
from ct2.execution.fingerprints import hash_values
from ct2.execution.records import Record
from ct2.execution.task import StageTask
from ct2.stages import STAGES
from ct2.storage import Location

FORMAT_VERSION = 1  # of the histogram files
_CACHE_DIRECTORY = f"counts-v{STAGES['stats'].algorithm_version}"


def run_stats(context: StageContext) -> Record:
    dataset = ShardedDataset(context.workdir, context.require_record("shard"))
    task, settings = StageTask(context, [dataset.record]), context.recipe.stats
    if task.record:
        return task.reuse_record(task.record)
    context.stop_dry_run(task)

    from ct2.cluster.datasets import map_tables
    from ct2.color.histogram import count_tokens, create_histogram
    from ct2.metrics.plots import plot_masks, plot_prior

    tables = [
        pa.Table.from_pandas(rows.assign(split=split), preserve_index=False)
        for split in SPLITS
        for _, rows in dataset.get_split(split).groupby("shard")
    ]
    histograms, counted_photos = {split: create_histogram() for split in SPLITS}, 0
    with task.start_run() as run:
        context.connections.start_ray()
        dataset.log_splits(run, *SPLITS)
        with track_progress("stats", sum(map(len, tables))) as advance:
            for table in map_tables(partial(count_shard, context.workdir), tables):
                [row] = table.to_pylist()
                histograms[row["split"]] += np.load(io.BytesIO(row["npz"]))["counts"]
                counted_photos += 0 if row["cached"] else row["photo_count"]
                advance(row["photo_count"])

        train_counts, val_counts = (count_tokens(histograms[split]) for split in SPLITS)
        prior = ColorPrior.from_counts(train_counts, settings.coverage, settings.uniform_share)
        coverage, mask_sizes = prior.compute_coverage(val_counts), list(map(len, prior.masks))
        (task.directory / "histograms.npz").write(_serialize_arrays(**histograms))
        task.save_artifact(run, "prior.png", plot_prior(histograms["train"], prior))
        task.save_artifact(run, "masks.png", plot_masks(histograms["train"], prior))
        run.log_metrics(
            {
                "val_coverage": coverage,
                "pixels": train_counts.sum(),
                "photos_counted": counted_photos,
            }
            | {f"tokens_in_band_{band}": size for band, size in enumerate(mask_sizes)}
        )
        fields = prior.model_dump()
        record = task.write_record(run, hash_values(fields), prior=fields, val_coverage=coverage)
    print_message(
        f"stats: the four bands allow {', '.join(map(str, mask_sizes))} tokens, which cover "
        f"{coverage:.3%} of the validation pixels"
    )
    return record


def count_shard(workdir: Location, table: pa.Table) -> pa.Table:
    """Returns a shard's histogram, which is cached under the digest of its photos."""
    from ct2.color.histogram import add_to_histogram, create_histogram
    from ct2.data.prepare import decode_jpeg

    rows = table.to_pandas()
    path = _get_cache_path(workdir, rows)
    if not (is_cached := path.get_info() is not None):
        histogram = create_histogram()
        for jpeg in read_spans(workdir, [member.span for member in manifest.get_members(rows)]):
            add_to_histogram(histogram, decode_jpeg(jpeg))
        path.write(_serialize_arrays(counts=histogram))
    row = {"split": rows["split"][0], "photo_count": len(rows), "cached": is_cached}
    return pa.Table.from_pylist([row | {"npz": path.read()}])


def list_cached_histograms(dataset: ShardedDataset) -> list[Location]:
    shards = dataset.rows[dataset.rows["status"] == manifest.KEPT].groupby("shard")
    return [_get_cache_path(dataset.workdir, rows) for _, rows in shards]


def _get_cache_path(workdir: Location, rows: pd.DataFrame) -> Location:
    return workdir / "stats" / _CACHE_DIRECTORY / f"{manifest.compute_digest(rows)}.npz"


def _serialize_arrays(**arrays: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, format_version=FORMAT_VERSION, **arrays)
    return buffer.getvalue()
