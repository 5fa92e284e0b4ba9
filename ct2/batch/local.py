"""Runs a batch on this machine, with one thread per core."""

import gc
import os
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ct2.batch.destination import check_writable
from ct2.batch.job import Job, Outcome, Output, Result
from ct2.batch.options import BatchOptions
from ct2.batch.planning import attach_captions, chunk_outputs
from ct2.batch.run import run_batch
from ct2.batch.selection import Selection, list_input_files
from ct2.batch.worker import write_outputs
from ct2.data import sources
from ct2.data.entry import Entry, EntryKind, sanitize_name
from ct2.data.entry_codec import ENTRY_CODEC
from ct2.data.spool import Spool
from ct2.errors import CT2Error, PhotoError, UsageError
from ct2.hardware import get_cpu_count, get_memory_worker_limit, pause_gc, tune_allocator
from ct2.images.formats import get_format
from ct2.inference.pipeline import Predictor
from ct2.models.references import UriResolver, resolve_model
from ct2.storage import Location, parse_location


def colorize_files(
    source_paths: list[str], output_path: str, options: BatchOptions, resolve_uri: UriResolver
) -> Collection[Outcome]:
    locations, destination = list(map(parse_location, source_paths)), parse_location(output_path)
    entries = _list_entries(locations, destination)
    selection = Selection.create(locations, entries)
    is_one_photo = len(entries) == 1 and selection.is_one_photo
    if output_name := _parse_output_name(output_path, options, is_one_photo):
        options = BatchOptions.parse(dict(options) | {"format": os.path.splitext(output_name)[1]})
    if is_one_photo:
        [photo] = entries
        try:
            sources.check_header(photo)
        except PhotoError as error:
            raise CT2Error(f"{photo.file}: {error}") from None
    check_writable(directory := destination.parent if output_name else destination)
    entries = attach_captions(entries, options)
    model = resolve_model(options.model, resolve_uri, any(entry.caption for entry in entries))

    tune_allocator()
    with pause_gc():  # torch is imported after the checks, because that takes seconds
        from ct2.inference.torch_predictor import TorchPredictor
        from ct2.models.weights import load_network

        predictor = TorchPredictor.optimize(load_network(model), None, "auto")
        gc.freeze()
    job = Job(directory, selection, predictor.info, options)
    return run_batch(job, entries, partial(_run_threads, job, predictor), output_name)


def _list_entries(locations: list[Location], destination: Location) -> Collection[Entry]:
    all_files = Spool(ENTRY_CODEC)
    for location in dict.fromkeys(locations):
        if location.is_directory() and location.resolve() == destination.resolve():
            raise UsageError(f"{destination} is the source itself; choose another directory")
        files = list_input_files(location, (destination,))
        if len(locations) > 1 and (location.is_directory() or next(iter(files)).is_container):
            prefix = sanitize_name(location.name)
            all_files.extend(e._replace(name=f"{prefix}/{e.name}".rstrip("/")) for e in files)
        else:
            all_files.extend(files)
    entries = sources.spool_members(all_files)
    if all(entry.kind is EntryKind.SKIPPED for entry in entries):
        raise UsageError(f"{locations[0]} holds no photos")
    return entries


def _parse_output_name(path: str, options: BatchOptions, is_one_photo: bool) -> str | None:
    """Returns the file name in `path`, or None if `path` names a directory."""
    location = parse_location(path)
    if location.is_directory() or path.endswith(("/", os.sep)):
        return None
    if is_one_photo and os.path.splitext(location.name)[1][1:].isalpha():
        if options.format and get_format(location.name) != get_format(f"_{options.suffix}"):
            raise UsageError(f"--format {options.format} does not match the name {location.name}")
        return location.name
    if get_format(location.name) or location.get_info():
        raise UsageError(f"{location} must be a directory; name one, or end the name with /")
    return None


def _run_threads(job: Job, predictor: Predictor, outputs: Collection[Output]) -> Iterator[Result]:
    """Each thread handles entire photos, so decoding, prediction and encoding overlap."""
    import cv2
    import torch

    thread_count = min(get_cpu_count(), get_memory_worker_limit(), len(outputs))
    torch.set_num_threads(get_cpu_count() // thread_count)
    cv2.setNumThreads(get_cpu_count() // thread_count)
    chunks = chunk_outputs(job, outputs, thread_count, max_size=8)
    pool, write_chunk = (
        ThreadPoolExecutor(thread_count),
        partial(write_outputs, job, predictor=predictor),
    )
    try:
        for results in pool.map(write_chunk, chunks, buffersize=64 * thread_count):
            yield from results
    finally:
        pool.shutdown(cancel_futures=True)
