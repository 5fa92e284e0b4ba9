"""Stage 1: writes the photos as shuffled WebDataset tars, with a manifest.

It builds on the latest run with the same settings: it reads only new and changed photos, and keeps
each shard whose photos all remain.
"""

from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import pandas as pd

from ct2.config.recipe import Data, drop_defaults
from ct2.console import print_message
from ct2.data import manifest, sources
from ct2.data.captioned import get_captions_stamp
from ct2.data.demo import write_demo
from ct2.data.entry import Entry, EntryKind
from ct2.data.manifest import KEPT, REJECTED, SKIPPED
from ct2.data.shards import find_damaged_shards
from ct2.errors import CT2Error, UsageError
from ct2.execution.context import StageContext
from ct2.execution.dataset import (
    DEMO_DESCRIPTION,
    MANIFEST_FILE,
    SPLITS,
    STORED_SPLITS,
    ShardedDataset,
)
from ct2.execution.fingerprints import hash_values
from ct2.execution.records import Record
from ct2.execution.task import StageTask
from ct2.stages.shard import history
from ct2.storage import Location, parse_location

if TYPE_CHECKING:
    from ct2.tracking.runs import StageRun

_EARLIER_RELEASE_NOTICE = (
    "shard: an earlier ct2 wrote these shards, so they keep the photos' metadata, and validation "
    "may include gray photos and near-duplicates. To rebuild them, delete {}"
)


def run_shard(context: StageContext) -> Record:
    workdir, data, locations = context.workdir, context.recipe.data, _get_sources(context)
    excluded = (workdir, *map(parse_location, filter(None, [context.recipe.infer.dest])))
    files = {source: sources.list_files(path, excluded) for source, path in locations.items()}
    caption_files = data.captions, data.val_captions, data.pairs
    stamps = [get_captions_stamp(path, chain(*files.values())) for path in caption_files]
    inputs = [list(map(sources.fingerprint_entries, files.values())), stamps]
    latest, trained_results = (
        context.read_latest_record("shard"),
        history.list_trained_results(workdir),
    )
    if (task := _find_earlier_release_task(context, latest, inputs)) and task.record:
        print_message(_EARLIER_RELEASE_NOTICE.format(workdir / "shard" / "latest.json"))
        return task.reuse_record(task.record)
    task, base = _select_task(context, latest, inputs, trained_results)
    damaged = find_damaged_shards(workdir, base.outputs["shards"]) if base else []
    if task.record and not damaged:
        return task.reuse_record(task.record)
    context.stop_dry_run(task, f"{len(damaged)} shard(s) are damaged" if task.record else "")

    from ct2.stages.shard.captions import gather_captions
    from ct2.stages.shard.reading import build_manifest
    from ct2.stages.shard.writing import repair_shards, write_new_shards

    with task.start_run() as run:
        context.connections.start_ray()
        entries = {key: _expand_source(key, path, files[key]) for key, path in locations.items()}
        previous = ShardedDataset(workdir, base).rows if base else manifest.to_table([]).to_pandas()
        if task.record:
            print_message(f"shard: rebuilding {len(damaged)} damaged shard(s)")
            repair_shards(task, entries, previous[previous["shard"].isin(damaged)])
            return task.reuse_record(task.record)
        previous.loc[previous["shard"].isin(damaged), "shard"] = ""
        trained = history.read_trained_photos(workdir, latest, trained_results)
        captions = gather_captions(task, run, locations, entries)
        rows, read_count = build_manifest(task, entries, previous, trained, captions)
        _check_splits(data, rows)
        history.write_trained_photos(task.directory, trained, rows)
        reused = manifest.find_reusable_shards(rows, previous) - {""}
        del files, entries, captions, previous, trained  # these take a gigabyte for ImageNet
        sizes = {name: base.outputs["shards"][name] for name in sorted(reused)} if base else {}
        sizes |= write_new_shards(task, rows, reused)
        run.log_metrics({"photos_read": read_count})
        return _finish_task(task, run, rows, sizes, trained_results)


def _find_earlier_release_task(
    context: StageContext, latest: Record | None, inputs: list[Any]
) -> StageTask | None:
    """Returns the task of `latest` if it is of algorithm version 1, and is still valid.

    New shards have other checksums, which would restart an unfinished training from step 0.
    """
    if not latest or latest.algorithm_version != 1:
        return None
    stage = context.stage._replace(algorithm_version=1)
    task = StageTask(replace(context, stage=stage), [], *inputs)
    is_current = task.fingerprint == latest.fingerprint
    is_valid = is_current and not find_damaged_shards(context.workdir, latest.outputs["shards"])
    return task if is_valid else None


def _select_task(
    context: StageContext, latest: Record | None, inputs: list[Any], trained_results: list[str]
) -> tuple[StageTask, Record | None]:
    """Returns the task, and the record whose manifest and shards it builds on."""
    task = StageTask(context, [], *inputs)
    if (outdated := task.record) and not history.covers_trainings(outdated, trained_results):
        # A model was trained on other photos since, so the trainings become one more input.
        task = StageTask(context, [], *inputs, latest.outputs.get("trained") if latest else None)
        if not (task.record and history.covers_trainings(task.record, trained_results)):
            task = StageTask(context, [], *inputs, trained_results)
    base = task.record or outdated or latest
    expected = context.stage.algorithm_version, drop_defaults(task.settings)
    is_compatible = base and (base.algorithm_version, drop_defaults(base.settings)) == expected
    return task, base if is_compatible else None


def _get_sources(context: StageContext) -> dict[str, Location]:
    data = context.recipe.data
    if data.train:
        return {key: parse_location(getattr(data, key)) for key in SPLITS if getattr(data, key)}
    if data.val or context.resolved.name != "quickstart":
        raise UsageError("data.train is not set; name the photos with --data.train")
    print_message(f"This is a demonstration, on {DEMO_DESCRIPTION}. To train, set --data.train.")
    if not (directory := context.workdir / "demo").is_directory():
        context.stop_dry_run(None)
    if not context.is_dry_run:
        write_demo(directory)
    return {split: directory / split for split in SPLITS}


def _expand_source(source: str, location: Location, files: list[Entry]) -> list[Entry]:
    from ct2.cluster.datasets import list_members_on_cluster
    from ct2.cluster.resources import check_shared_path

    check_shared_path(f"data.{source}", location if location.is_directory() else files[0].file)
    entries = sources.expand_containers(files, list_members_on_cluster)
    for entry in entries:
        # A truncated archive is an error, because training on a part of it would go unnoticed.
        if entry.kind is EntryKind.BROKEN and entry.stamp:
            member = f"{entry.name} in " if entry.depth else ""
            raise CT2Error(f"{member}{entry.file}: {entry.cause}")
    return entries


def _finish_task(
    task: StageTask, run: StageRun, rows: pd.DataFrame, sizes: dict, trained_results: list[str]
) -> Record:
    path, causes, splits = task.directory / MANIFEST_FILE, _count_causes(rows), {}
    manifest.write_manifest(path, rows)
    for split in STORED_SPLITS:
        if len(kept := manifest.get_kept_rows(rows, split)):
            splits[split] = {"digest": manifest.compute_digest(kept), "photos": len(kept)}
    skipped, rejected = int((rows["status"] == SKIPPED).sum()), sum(causes.values())
    metrics: dict = {f"kept_{split}": splits[split]["photos"] for split in SPLITS}
    metrics |= {"photos_in": len(rows) - skipped, "rejected": rejected, "skipped": skipped}
    run.log_metrics(metrics | {f"rejected_{c.replace(' ', '_')}": n for c, n in causes.items()})
    run.log_file(MANIFEST_FILE, path.read())
    record = task.write_record(
        run, hash_values(splits), shards=sizes, trained=trained_results, **splits
    )
    ShardedDataset(task.context.workdir, record).log_splits(run, *SPLITS)
    (task.directory / "staging").delete()
    details = "".join(f", {count:,} {cause}" for cause, count in causes.items())
    details += f"; {skipped:,} other files skipped" if skipped else ""
    print_message(
        f"shard: {metrics['kept_train']:,} training and {metrics['kept_val']:,} validation photos "
        f"in {len(sizes):,} shards; {rejected:,} left out{details}. Each is listed in {path}"
    )
    return record


def _count_causes(rows: pd.DataFrame) -> dict[str, int]:
    causes = rows.loc[rows["status"] == REJECTED, "cause"].str.replace(r"(?s):.*", "", regex=True)
    return {str(cause): int(count) for cause, count in causes.value_counts().sort_index().items()}


def _check_splits(data: Data, rows: pd.DataFrame) -> None:
    for split in SPLITS:
        if not manifest.get_kept_rows(rows, split).empty:
            continue
        if split == "val" and not data.val:
            raise UsageError(
                f"none of the {(rows['status'] == KEPT).sum()} photos fell into the validation "
                "split, which takes no photo that a model was trained on; set data.val, or raise "
                "data.val_share"
            )
        counts = _count_causes(rows[rows["source"] == split])
        causes = ", ".join(f"{count} {cause}" for cause, count in counts.items())
        raise UsageError(f"data.{split} contains no usable photos ({causes or 'none found'})")
