"""Distributes the scoring of photos over the cluster."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import ray

from ct2.cluster.datasets import TableFunction, map_tables_in_actors
from ct2.cluster.placement import Placement, request_workers
from ct2.cluster.predictors import SharedModel
from ct2.config.recipe import Evaluate
from ct2.data.entry import Entry
from ct2.data.entry_rows import decode_entries, encode_entries
from ct2.execution.context import StageContext
from ct2.models.directory import ModelDirectory


def score_on_cluster(
    context: StageContext,
    photos: list[Entry],
    pictures: list[Entry],
    models: dict[str, ModelDirectory],
    extractors: tuple[Any, Any],
) -> Iterator[pa.Table]:
    """Yields tables of measurements, with one row for each of `photos`, in order."""
    settings = context.recipe.evaluate
    context.connections.start_ray()
    # The chunks do not depend on the worker count, so neither does the order of any sum.
    size = min(256, max(8, len(photos) // 50))
    chunks = [photos[i : i + size] + pictures[i : i + size] for i in range(0, len(photos), size)]
    placement = request_workers("evaluate", settings.workers, settings.gpu, len(chunks))
    count, gpu = placement.worker_count, placement.gpu
    shared = {subject: SharedModel.upload(model, gpu) for subject, model in models.items()}
    create_scorer = partial(_create_scorer, shared, ray.put(extractors), settings, placement)
    chunk_tables = map(encode_entries, chunks)
    return map_tables_in_actors(
        create_scorer,
        chunk_tables,
        count,
        gpu,
        ordered=True,
        max_actor_count=placement.max_worker_count,
    )


def _create_scorer(
    models: dict[str, SharedModel], weights: Any, settings: Evaluate, placement: Placement
) -> TableFunction:
    """Runs once in each actor. Without `models`, a table's second half holds the pictures."""
    import torch

    from ct2.metrics.clip import Clip
    from ct2.metrics.scorer import Scorer

    thread_count = placement.get_thread_count()
    torch.set_num_threads(thread_count)
    predictors = {k: models[k].load_predictor(thread_count, settings.precision) for k in models}
    clip = Clip(settings.clip) if "r_precision" in settings.metrics else None
    scorer = Scorer(*ray.get(weights), settings.precision, clip)  # type: ignore[call-arg]
    size = None if settings.protocol == "prints" else settings.size
    with_damage = size is None or "damage_shift" in settings.metrics

    def score_table(table: pa.Table) -> pa.Table:
        entries, count = decode_entries(table), len(table) if models else len(table) // 2
        return scorer.score_photos(entries[:count], entries[count:], predictors, size, with_damage)

    return score_table
