"""Stage 6: colorizes an archive on Ray Data."""

import os
import time
from collections.abc import Collection
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from ct2.batch.destination import check_writable, lock_destination
from ct2.batch.receipts import STORE_NAME
from ct2.batch.selection import Selection, list_input_files
from ct2.console import print_message
from ct2.data import sources
from ct2.data.captioned import get_captions_stamp
from ct2.data.entry import Entry, EntryKind
from ct2.errors import CT2Error, UsageError
from ct2.execution.context import StageContext
from ct2.execution.dataset import MANIFEST_FILE, ShardedDataset
from ct2.execution.fingerprints import hash_values
from ct2.execution.records import Record
from ct2.execution.task import StageTask
from ct2.images.formats import get_format
from ct2.models.directory import ModelDirectory
from ct2.stages.infer.model import select_model
from ct2.storage import PARTIAL_SUFFIX, Location, parse_location

if TYPE_CHECKING:
    from ct2.tracking.runs import StageRun

SHEET_FILE = "before-and-after.jpg"


def check_infer(context: StageContext) -> None:
    paths = context.recipe.infer.source, context.recipe.infer.dest
    source, destination = (parse_location(path) if path else None for path in paths)
    if source and not (source.get_info() or source.is_directory() or sources.is_pattern(source)):
        raise UsageError(f"infer.source {source} does not exist")
    if source and destination and source.resolve() == destination.resolve():
        raise UsageError("infer.dest is infer.source itself; choose another directory")
    if destination and destination.get_info():
        raise UsageError(f"infer.dest must be a directory, and {destination} is a file")
    if destination and not context.is_dry_run:
        check_writable(destination)


def run_infer(context: StageContext) -> Record:
    check_infer(context)
    settings, model = context.recipe.infer, select_model(context)
    print_message(f"infer: the model is {model.label}, with digest {model.spec.digest}")
    files, origin = _list_inputs(context)
    listing = sources.fingerprint_entries(files)
    captions = get_captions_stamp(settings.captions, files)
    digests = model.spec.digest, *(() if settings.upgrade else model.spec.earlier_digests)
    tasks = [StageTask(context, [], listing, digest, captions) for digest in digests]
    task = next((each for each in tasks if each.record), tasks[0])
    destination = parse_location(settings.dest) if settings.dest else task.directory / "photos"
    record = task.record
    reason = _find_rerun_reason(record, settings.overwrite, destination) if record else ""
    if record and not reason:
        return task.reuse_record(record)
    context.stop_dry_run(task, reason)

    from ct2.batch.planning import attach_captions
    from ct2.cluster.datasets import list_members_on_cluster
    from ct2.cluster.resources import check_shared_path

    with task.start_run() as run:
        context.connections.start_ray()
        sample = next(entry for entry in files if entry.kind is not EntryKind.SKIPPED)
        check_shared_path("infer.source", sample.file)
        check_shared_path("infer.dest", destination / STORE_NAME, writable=True)
        entries = sources.spool_members(files, list_members_on_cluster)
        if all(entry.kind is EntryKind.SKIPPED for entry in entries):
            raise UsageError(f"{origin} contains no photos")
        entries = attach_captions(entries, settings)
        run.log_dataset("infer", listing, origin, sum(entry.readable for entry in entries))
        run.log_settings({}, {"model": model.label, "model.digest": model.spec.digest})
        outputs = _run_batch(task, run, model, entries, destination)
        outputs |= {"dest": str(destination), "dest_state": _hash_listing(destination)}
        return task.write_record(run, task.fingerprint, **outputs)


def _find_rerun_reason(record: Record, overwrite: bool, destination: Location) -> str:
    """Returns why the batch of `record` must run again, or else an empty string."""
    if overwrite:  # it is not in the fingerprint, and may have corrections to replace
        return "infer.overwrite is set"
    if record.outputs["failed"]:
        return f"{record.outputs['failed']:,} photos failed, and are retried"
    if not ((name := record.outputs.get("manifest")) and (destination / name).get_info()):
        return "its destination has no manifest"
    if record.outputs["dest_state"] != _hash_listing(destination):
        return "its outputs have changed"
    return ""


def _list_inputs(context: StageContext) -> tuple[Collection[Entry], str]:
    settings = context.recipe.infer
    if settings.source:
        source = parse_location(settings.source)
        excluded = (context.workdir, *map(parse_location, filter(None, [settings.dest])))
        return list_input_files(source, excluded), str(source)
    dataset = ShardedDataset(context.workdir, context.require_record("shard"))
    photos = [  # a shard stores every photo as a JPEG
        photo if get_format(photo.name) == "JPEG" else photo._replace(name=f"{photo.name}.jpg")
        for photo in dataset.build_entries(dataset.get_split("val"))
    ]
    return photos, dataset.describe_source("val")


def _run_batch(
    task: StageTask,
    run: StageRun,
    model: ModelDirectory,
    entries: Collection[Entry],
    destination: Location,
) -> dict[str, Any]:
    """Colorizes `entries`, writes the manifest and the sheet, and returns the record's outputs."""
    from ct2.batch.job import Job
    from ct2.batch.run import run_locked_batch
    from ct2.batch.summary import report_outcomes
    from ct2.inference.torch_predictor import get_predictor_info
    from ct2.models.weights import load_network
    from ct2.stages.infer.manifest import encode_manifest, publish_manifest
    from ct2.stages.infer.sheet import render_batch_sheet
    from ct2.stages.infer.workers import write_outputs_on_cluster

    settings, info = task.context.recipe.infer, get_predictor_info(load_network(model), False)
    per_shard = settings.photos_per_shard if settings.output == "shards" else None
    source = parse_location(settings.source) if settings.source else task.context.workdir
    # Without a source, the inputs are the validation photos, which all have real colors.
    options = settings if settings.source else settings.model_copy(update={"recolor": True})
    job = Job(destination, Selection.create([source], entries), info, options, per_shard)
    writer = partial(write_outputs_on_cluster, job, model, settings)
    with lock_destination(destination):
        print_message(f"infer: comparing {len(entries):,} inputs with {destination}")
        start_time = time.monotonic()
        outcomes = run_locked_batch(job, entries, writer, task.name)
        seconds, manifest = time.monotonic() - start_time, encode_manifest(outcomes, model)
        manifest_name = publish_manifest(job, entries, manifest)

    task.save_artifact(run, MANIFEST_FILE, manifest)
    if sheet := render_batch_sheet(job, entries, outcomes, task.directory / MANIFEST_FILE):
        task.save_artifact(run, SHEET_FILE, sheet)
    counts = report_outcomes(outcomes, destination)
    photo_count = len(outcomes) - counts["skipped"]
    failure_rate = counts["failed"] / max(1, photo_count)
    counts["colorized"] = counts["new"] + counts["replaced"]
    rates = {"photos_per_second": counts["colorized"] / seconds, "failure_rate": failure_rate}
    run.log_metrics(counts | rates)
    print_message(f"infer: the manifest is {destination / manifest_name}")
    verdict = f"{counts['failed']:,} of {photo_count:,} photos failed, which"
    limit = f"infer.max_failure_rate ({settings.max_failure_rate:g})"
    if failure_rate > settings.max_failure_rate:
        raise CT2Error(
            f"{verdict} exceeds {limit}; the causes are in {destination / manifest_name}"
        )
    if counts["failed"]:
        print_message(f"infer: {verdict} is within {limit}; repeat the command to retry them")
    return {**counts, "manifest": manifest_name}


def _hash_listing(destination: Location) -> str:
    """Changes when an output is removed or edited. A sum does not depend on the listing's order."""
    files = destination.list_files((destination / STORE_NAME,))
    texts = (f"{i.path}\0{i.stamp}" for i in files if not i.path.endswith(PARTIAL_SUFFIX))
    return hash_values(sum(int.from_bytes(sha256(os.fsencode(text)).digest()) for text in texts))
