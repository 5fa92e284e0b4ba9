"""Allows one run at a time in a workdir. Both locks are released when their process exits."""

import contextlib
import getpass
import hashlib
import os
import socket
import time
from collections.abc import Iterator
from typing import Any

import filelock
import tenacity

from ct2.errors import CT2Error
from ct2.storage import LocalPath, Location, get_cache_directory


def get_workdir_key(workdir: Location) -> str:
    return hashlib.sha256(os.fsencode(str(workdir.resolve()))).hexdigest()[:16]


def describe_holder(command: str) -> str:
    user, since = f"{getpass.getuser()}@{socket.gethostname()}", time.strftime("%F %T %Z")
    return f"`ct2 {command}`, process {os.getpid()} of {user}, since {since}"


@contextlib.contextmanager
def hold_machine_lock(workdir: Location, holder: str) -> Iterator[None]:
    if not isinstance(directory := workdir, LocalPath):
        directory = LocalPath(str(get_cache_directory() / "locks" / get_workdir_key(workdir)))
    holder_file = directory / ".lock-holder"
    try:  # the timeout lets a new holder write its description
        lock = filelock.FileLock((directory / ".lock").path).acquire(timeout=0.2)
    except filelock.Timeout:
        current = holder_file.read().decode() if holder_file.get_info() else "another run"
        raise CT2Error(f"{workdir} is in use by {current}") from None
    with lock:
        holder_file.write(holder.encode(errors="replace"))
        yield


@contextlib.contextmanager
def hold_cluster_lock(workdir: Location, holder: str) -> Iterator[None]:
    """Uses a named actor. It is not detached, so Ray removes it when the driver exits."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor_class: Any = ray.remote(num_cpus=0)(_LockActor)
    options = {"name": f"ct2-{get_workdir_key(workdir)}", "namespace": "ct2", "get_if_exists": True}

    # Ray takes a few seconds to detect that a driver has exited.
    @tenacity.retry(stop=tenacity.stop_after_delay(10), wait=tenacity.wait_fixed(1), reraise=True)
    def acquire_lock() -> Any:
        actor = actor_class.options(**options, scheduling_strategy=node).remote(holder)
        if (current := ray.get(actor.get_holder.remote(), timeout=60)) != holder:
            raise CT2Error(f"{workdir} is in use by {current}")
        return actor

    lock = acquire_lock()
    try:
        yield
    finally:
        ray.kill(lock)


class _LockActor:
    def __init__(self, holder: str) -> None:
        self.holder = holder

    def get_holder(self) -> str:
        return self.holder
