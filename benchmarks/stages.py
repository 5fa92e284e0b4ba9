"""The stages on a running Ray cluster, and the same functions in a plain process pool."""

import contextlib
import multiprocessing
import shutil
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import cycle
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.case import Row, Setup, run_cli
from ct2.cluster import launch
from ct2.hardware import configure_worker_process, get_cpu_count
from ct2.storage import parse_location

_ROUNDS = 5


def _write_photos(setup: Setup) -> Path:
    """The first `count` photos. If there are fewer, shifted copies make up the number."""
    directory = setup.temp_directory / "photos"
    directory.mkdir()
    for index, path in zip(range(setup.count), cycle(setup.photos)):
        if shift := index // len(setup.photos):
            pixels = np.roll(Image.open(path).convert("RGB"), shift, axis=1)
            Image.fromarray(pixels).save(directory / f"{index}.jpg", quality=90)
        else:
            (directory / f"{index}.jpg").symlink_to(path)
    return directory


def _run_stage(setup: Setup, stage: str, workdir: str, *flags: object) -> None:
    store = "--tracking.uri", f"sqlite:///{setup.temp_directory}/mlflow.db"
    run_cli(stage, "quickstart", "--workdir", setup.temp_directory / workdir, *store, *flags)


@contextlib.contextmanager
def _start_cluster(setup: Setup) -> Iterator[Callable[..., Row]]:
    def build_row(stage: str, *flags: object) -> Row:
        return Row(
            f"ct2 {stage}", setup.count, partial(_run_stage, setup, stage, "work", *flags), 1
        )

    with launch.connect_ray(None):
        for stage in ("shard", "stats"):  # the demonstration's photos start the workers and MLflow
            _run_stage(setup, stage, "demo")
        yield build_row
    for workdir in ("demo", "work"):
        shutil.rmtree(setup.temp_directory / workdir)


def _create_pool() -> Pool:
    pool = multiprocessing.get_context("spawn").Pool(get_cpu_count(), configure_worker_process)
    pool.map(abs, range(99))
    return pool


def benchmark_shard_and_stats(setup: Setup) -> Iterator[Row]:
    """Alternates between Ray and the pool, because a machine's speed drifts."""
    launch.configure_ray(embedded=True)
    photos = _write_photos(setup)
    with _create_pool() as pool:
        for row in _iter_pool_rows(setup, pool, photos):
            row.run()  # warms it up
        for _ in range(_ROUNDS):
            with _start_cluster(setup) as build_row:
                yield build_row("shard", "--data.train", photos)
                yield build_row("stats")
            yield from _iter_pool_rows(setup, pool, photos)


def _iter_pool_rows(setup: Setup, pool: Pool, photos: Path) -> Iterator[Row]:
    import pyarrow as pa

    from ct2.data import manifest, shards, sources
    from ct2.data.inspect import inspect_photos
    from ct2.data.selection import SelectionRules, select_photos
    from ct2.stages.stats import count_shard

    workdir, groups = parse_location(setup.temp_directory / "pool"), []

    def run_shard() -> None:
        chunks = sources.chunk_entries(sources.list_files(parse_location(photos)), 256)
        tables = pool.map(partial(inspect_photos, workdir, "staging", "train", 512), chunks, 1)
        rows = select_photos(pa.concat_tables(tables).to_pandas(), SelectionRules(0.2, 10))
        groups.extend(manifest.assign_shards(rows[rows["status"] == manifest.KEPT], 1000))
        jobs = [(workdir, f"{i}.tar", manifest.get_members(g)) for i, g in enumerate(groups)]
        pool.starmap(shards.write_shard, jobs, 1)

    def run_stats() -> None:
        tables = [
            pa.Table.from_pandas(g.assign(split="train"), preserve_index=False) for g in groups
        ]
        pool.map(partial(count_shard, workdir), tables, 1)

    yield Row("peer: shard in a process pool", setup.count, run_shard, 1)
    yield Row("peer: stats in a process pool", setup.count, run_stats, 1)
    workdir.delete()


def benchmark_infer(setup: Setup) -> Iterator[Row]:
    launch.configure_ray(embedded=True)
    with _start_cluster(setup) as build_row:
        flags = "--infer.model", "starter", "--infer.recolor"
        yield build_row("infer", "--infer.source", _write_photos(setup), *flags)


def benchmark_infer_in_pool(setup: Setup) -> Iterator[Row]:
    from ct2.batch.job import Job
    from ct2.batch.options import BatchOptions
    from ct2.batch.planning import chunk_outputs, plan_outputs
    from ct2.batch.selection import Selection
    from ct2.data import sources

    photos, workdir = (
        parse_location(_write_photos(setup)),
        parse_location(setup.temp_directory / "work"),
    )
    entries, options = sources.list_files(photos), BatchOptions(recolor=True)
    job = Job(workdir / "out", Selection.create([photos], entries), _load_starter().info, options)
    with _create_pool() as pool:

        def run() -> None:
            outputs, *_ = plan_outputs(job, sources.list_files(photos))
            pool.map(
                partial(_write_outputs, job), chunk_outputs(job, outputs, get_cpu_count(), 32), 1
            )

        yield Row("peer: infer in a process pool", setup.count, run, 1)


def benchmark_scoring(setup: Setup) -> Iterator[Row]:
    photos = min(100, len(setup.photos))
    flags = "--model", "starter", "--workdir", setup.temp_directory / "work"
    originals = setup.write_resized_photos(photos, 256, 256)[0].parent
    yield Row(
        "ct2 score, with Ray's start", photos, partial(run_cli, "score", originals, *flags), 1
    )


@cache
def _load_starter() -> Any:
    import torch

    from ct2 import Colorizer

    torch.set_num_threads(1)
    return Colorizer.load("starter").predictor


def _write_outputs(job: Any, outputs: Any) -> None:
    from ct2.batch.worker import write_outputs

    write_outputs(job, outputs, _load_starter())
