"""Requests a stage's workers from the cluster, which may have to add nodes for them first."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import ray
from ray.util import placement_group, remove_placement_group

from ct2.cluster.resources import check_nodes, get_capacity, get_node_resources, get_result
from ct2.cluster.session import get_session, leave_job_directory
from ct2.console import print_message
from ct2.errors import CT2Error, UsageError
from ct2.hardware import find_cuda_error

_MESSAGE_INTERVAL = 60  # seconds
_BUSY_ADVICE = "stop another job, or raise cluster.timeout"


class Placement(NamedTuple):
    worker_count: int
    gpu: bool
    max_worker_count: int  # the limit for an actor pool, if the cluster grows during the stage

    @property
    def resource(self) -> str:
        return "GPU" if self.gpu else "CPU"

    def get_thread_count(self) -> int:
        """Returns a worker's share of its node's CPUs. Call it in the worker."""
        node = get_node_resources()
        cpu_count = node.get("CPU", 1)
        if self.gpu:
            return max(1, int(cpu_count // node["GPU"]))
        node_worker_count = math.ceil(self.worker_count * cpu_count / max(1, get_capacity("CPU")))
        return max(1, int(cpu_count // node_worker_count))


def check_workers(stage: str, count: int | None, gpu: bool | None) -> None:
    """Rejects a request that embedded Ray can never satisfy. It does not request or wait."""
    resource = "GPU" if gpu or (gpu is None and get_capacity("GPU")) else "CPU"
    capacity = get_capacity(resource)
    if get_session().timeout is None and (count or 1) > capacity:
        setting = f"{stage}.workers is {count}" if capacity else f"{stage}.gpu is true"
        advice = "" if capacity else f"; to use CPUs, pass --{stage}.gpu false"
        raise UsageError(f"{setting}, but this machine has {capacity} {resource}s{advice}")


def request_workers(
    stage: str, count: int | None, gpu: bool | None, useful_count: int = 1
) -> Placement:
    """Waits until the cluster has the nodes for `count` workers, or for one by default.

    `count` and `gpu` are the stage's `workers` and `gpu` keys. By default there is one worker per
    GPU, or one per CPU up to `useful_count`.
    """
    check_workers(stage, count, gpu)
    if gpu is None and not get_capacity("GPU"):
        wait_for_capacity("CPU", 1)  # the first node may have GPUs
    if gpu or (gpu is None and get_capacity("GPU")):
        wait_for_capacity("GPU", count or 1, stage)
        if not (error := _probe_gpu()):
            count = count or max(1, get_capacity("GPU"))
            return Placement(count, True, count)
        if gpu:
            raise CT2Error(f"{stage}.gpu is true, but {error}")
        print_message(f"{stage}: using CPUs, because {error}")
        check_workers(stage, count, gpu=False)
    wait_for_capacity("CPU", count or 1, stage)
    default_count = max(1, min(get_capacity("CPU"), useful_count))
    can_grow = not count and get_session().timeout is not None
    count = count or default_count
    return Placement(count, False, max(count, useful_count) if can_grow else count)


def wait_for_capacity(resource: str, count: int, stage: str | None = None) -> None:
    """Returns when the live nodes have `count` of `resource` in total, whether free or in use."""
    leave_job_directory()  # relative arguments have been resolved by now
    if get_capacity(resource) >= count:
        return
    # The autoscaler adds nodes for a pending placement group. Unlike `request_resources`, it ends
    # with the driver's process, and does not replace another job's request.
    group = placement_group([{resource: 1}] * count)
    keys = f" or the values of {stage}.workers and {stage}.gpu" if stage else ""
    try:
        _wait_until(
            lambda: get_capacity(resource) >= count,
            lambda: f"{count} {resource}{'s' * (count > 1)} (it has {get_capacity(resource)})",
            f"check its autoscaler with `ray status`, or change cluster.timeout{keys}",
        )
    finally:
        remove_placement_group(group)
    check_nodes()


def wait_for_free_resources(bundles: list[dict[str, float]]) -> None:
    """Returns when other jobs leave enough resources to schedule all of `bundles` at once."""
    group = placement_group(bundles)
    try:
        _wait_until(
            lambda: group.wait(10),
            lambda: f"free resources for {len(bundles)} x {bundles[0]}",
            _BUSY_ADVICE,
        )
    finally:
        remove_placement_group(group)


def _wait_until(is_ready: Callable[[], bool], describe: Callable[[], str], advice: str) -> None:
    """Polls `is_ready` for up to `cluster.timeout`, and prints what it is waiting for."""
    timeout, start_time = get_session().timeout or math.inf, time.monotonic()
    message_time = 0
    while not is_ready():
        if (elapsed := time.monotonic() - start_time) >= timeout:
            raise CT2Error(
                f"timed out after {timeout:g} s waiting for the cluster to provide {describe()}; "
                f"{advice}"
            )
        if elapsed >= message_time:
            print_message(f"waiting for the cluster to provide {describe()}")
            message_time += _MESSAGE_INTERVAL
        time.sleep(0.5)


def _probe_gpu() -> str | None:
    """Ray counts the GPUs that the driver lists, even if torch cannot use them."""
    reference = ray.remote(num_cpus=0, num_gpus=1, max_calls=1)(find_cuda_error).remote()
    try:
        _wait_until(
            lambda: bool(ray.wait([reference], timeout=20)[0]),
            lambda: "a free GPU",
            _BUSY_ADVICE,
        )
    finally:
        ray.cancel(reference)
    return get_result(reference)
