"""Distributes a batch over the cluster. Full-size pixels never leave the actor that decodes them."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial

import pyarrow as pa

from ct2.batch.codecs import OUTPUT_CODEC, RESULT_CODEC
from ct2.batch.job import Job, Output, Result
from ct2.batch.planning import chunk_outputs
from ct2.batch.staging import get_temporary_path
from ct2.batch.worker import write_outputs
from ct2.cluster.datasets import TableFunction, map_tables_in_actors
from ct2.cluster.placement import request_workers
from ct2.cluster.predictors import RemotePredictor, SharedModel
from ct2.cluster.resources import get_capacity
from ct2.config.recipe import Infer
from ct2.inference.pipeline import Predictor
from ct2.models.directory import ModelDirectory

# Ray Data holds all of a dataset's blocks, so a larger batch runs as several datasets.
_WINDOW_CHUNKS, _WINDOW_BYTES = 16_384, 256 << 20
_CRASH_CAUSE = "its worker process crashed, probably for lack of memory"
type _Window = dict[int, bytes]  # the packed chunks that have no result yet, by index


def write_outputs_on_cluster(
    job: Job, model: ModelDirectory, settings: Infer, outputs: Collection[Output]
) -> Iterator[Result]:
    """Without GPUs, each CPU actor has its own model. With GPUs, they share one model per GPU."""
    useful_count = len(outputs) if job.photos_per_shard else math.ceil(len(outputs) / 8)
    placement = request_workers("infer", settings.workers, settings.gpu, useful_count)
    shared = SharedModel.upload(model, placement.gpu)
    job = replace(job, predictor_info=shared.info)  # the batch size depends on the device
    if placement.gpu:
        photo_count = len(outputs) * (job.photos_per_shard or 1)
        predictor = RemotePredictor(shared, placement.worker_count, photo_count)
        actor_count = min(max(1, get_capacity("CPU")), len(outputs))
        return run_actors(job, outputs, lambda: predictor, actor_count)

    def load_predictor() -> Predictor:  # in the actor, whose node decides the thread count
        return shared.load_predictor(placement.get_thread_count())

    counts = placement.worker_count, placement.max_worker_count
    return run_actors(job, outputs, load_predictor, *counts)


def run_actors(
    job: Job,
    outputs: Collection[Output],
    load_predictor: Callable[[], Predictor],
    actor_count: int,
    max_actor_count: int | None = None,
) -> Iterator[Result]:
    def load_writer() -> TableFunction:
        return partial(_write_table, job, load_predictor())

    def run_window(window: _Window, in_flight: int) -> Iterator[Result]:
        tables = (pa.table({"index": [i], "outputs": [window[i]]}) for i in list(window))
        for table in map_tables_in_actors(
            load_writer,
            tables,
            actor_count,
            skip_crashes=True,
            in_flight=in_flight,
            max_actor_count=max_actor_count,
        ):
            for row in table.to_pylist():
                del window[row["index"]]
                yield from RESULT_CODEC.unpack(row["results"])

    for window in _iter_windows(chunk_outputs(job, outputs, actor_count, 32)):
        yield from run_window(window, in_flight=2)
        # A file that crashes a decoder loses its chunk and the one queued behind it, so the second
        # pass sends one output at a time.
        for retry_window in _iter_windows([output] for output in _iter_outputs(window)):
            yield from run_window(retry_window, in_flight=1)
            for output in _iter_outputs(retry_window):
                get_temporary_path(job, output).unlink(missing_ok=True)  # a crash leaves it
                yield output.build_failure(_CRASH_CAUSE)


def _iter_windows(chunks: Iterable[list[Output]]) -> Iterator[_Window]:
    window, size = dict[int, bytes](), 0
    for index, chunk in enumerate(chunks):
        window[index] = OUTPUT_CODEC.pack(chunk)
        size += len(window[index])
        if len(window) >= _WINDOW_CHUNKS or size >= _WINDOW_BYTES:
            yield window
            window, size = {}, 0
    if window:
        yield window


def _iter_outputs(window: _Window) -> Iterator[Output]:
    return (output for data in window.values() for output in OUTPUT_CODEC.unpack(data))


def _write_table(job: Job, predictor: Predictor, table: pa.Table) -> pa.Table:
    chunks = map(OUTPUT_CODEC.unpack, table["outputs"].to_pylist())
    results = [RESULT_CODEC.pack(write_outputs(job, chunk, predictor)) for chunk in chunks]
    return pa.table({"index": table["index"], "results": results})
