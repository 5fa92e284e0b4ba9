"""Inspects the cluster's live nodes: their resources, and the paths that they mount."""

import os
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ct2.cluster.session import SharedPath, get_session
from ct2.errors import CT2Error
from ct2.storage import LocalPath, Location


def get_capacity(resource: str) -> int:
    return int(ray.cluster_resources().get(resource, 0))


def list_nodes() -> list[dict]:
    return [node for node in ray.nodes() if node["Alive"]]


def get_node_resources() -> dict[str, float]:
    """Returns the total resources of the node that runs this process."""
    node_id = ray.get_runtime_context().get_node_id()
    return next(node["Resources"] for node in ray.nodes() if node["NodeID"] == node_id)


def check_shared_path(key: str, location: Location, writable: bool = False) -> None:
    """Checks that every node sees a local path. If `writable`, it must be the same directory.

    Workers repeat the check until the session ends, which covers the nodes that join later.
    """
    session = get_session()
    if isinstance(location, LocalPath) and (session.timeout or len(list_nodes()) > 1):
        check_nodes([session.add_shared_path(key, location, writable)])


def check_nodes(paths: list[SharedPath] | None = None) -> None:
    """Checks `paths`, or by default all of the session's shared paths, on every live node."""
    directory = os.getcwd()
    strategies = [NodeAffinitySchedulingStrategy(n["NodeID"], soft=True) for n in list_nodes()]
    references = [
        _check_path.options(scheduling_strategy=strategy).remote(path)
        for path in paths or get_session().shared_paths
        for strategy in strategies
    ]
    for reference in references:
        get_result(reference)
    os.chdir(directory)  # a node on this host may have replaced it; see `leave_job_directory`


def get_result(reference: ray.ObjectRef) -> Any:
    """Like `ray.get`, but raises an expected error without Ray's traceback in its message."""
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        raise error.cause if isinstance(error.cause, CT2Error | OSError) else error from None


@ray.remote(num_cpus=0)
def _check_path(path: SharedPath) -> None:
    path.check_visible()
