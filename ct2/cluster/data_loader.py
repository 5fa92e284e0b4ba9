"""Decodes and augments a training worker's batches in Ray actors, and delivers them in order.

It does not use Ray Data, whose scheduler busy-waits under backpressure. That holds the GIL in the
training process, and makes a step on a CPU three times slower.
"""

from collections import deque
from collections.abc import Iterator
from itertools import batched, cycle, islice
from typing import Any

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ct2.cluster.resources import get_result
from ct2.data.sampler import Sampler
from ct2.hardware import configure_worker_process

_PHOTOS_PER_TASK, _TASKS_PER_ACTOR = 128, 2


def iter_training_batches(
    sampler: Sampler, steps: range, rank: int, world_size: int, actor_count: int
) -> Iterator[dict[str, np.ndarray]]:
    node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
    # The actors share the worker's CPUs, because waiting for free ones can deadlock a small cluster.
    actor_class: Any = ray.remote(num_cpus=0, max_restarts=2, max_task_retries=2)(_LoaderActor)
    actor_class, arguments = actor_class.options(scheduling_strategy=node), (ray.put(sampler), rank)
    actors = [actor_class.remote(*arguments, world_size) for _ in range(actor_count)]
    batch_size = len(sampler.get_positions(0, rank, world_size))
    chunks = batched(steps, max(1, _PHOTOS_PER_TASK // batch_size), strict=False)
    requests = (actor.load_steps.remote(chunk) for actor, chunk in zip(cycle(actors), chunks))
    pending = deque(islice(requests, _TASKS_PER_ACTOR * actor_count))
    while pending:
        batches = get_result(pending.popleft())
        pending.extend(islice(requests, 1))
        yield from batches


class _LoaderActor:
    def __init__(self, sampler: Sampler, rank: int, world_size: int) -> None:
        configure_worker_process()
        self.sampler, self.rank, self.world_size = sampler, rank, world_size

    def load_steps(self, steps: tuple[int, ...]) -> list[dict[str, np.ndarray]]:
        ranges = (self.sampler.get_positions(step, self.rank, self.world_size) for step in steps)
        return list(map(self.sampler.load_batch, ranges))
