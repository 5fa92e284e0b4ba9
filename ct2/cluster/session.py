"""What a command requires of the cluster's nodes, including nodes that join while it runs.

The state is global to the driver's process, like Ray's connection.
"""

import contextlib
import os
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from ct2.errors import UsageError
from ct2.storage import LocalPath


@dataclass(frozen=True)
class SharedPath:
    key: str
    location: LocalPath
    probe: LocalPath  # exists on every node that mounts `location`

    def check_visible(self) -> None:
        """Runs on a worker node."""
        import ray

        if not self.probe.get_info() and not self.probe.is_directory():
            raise UsageError(
                f"{self.key} ({self.location}) is not shared with the node at "
                f"{ray.util.get_node_ip_address()}; use s3://, or a directory that every node mounts"
            )


def leave_job_directory() -> None:
    """Changes out of a Ray job's `working_dir`, because torch cannot load in a deleted directory.

    Each node deletes and unpacks it for its first task, and nodes on one host share one copy.
    """
    with contextlib.suppress(FileNotFoundError):
        if "runtime_resources" not in Path.cwd().parts:
            return
    os.chdir("/")


@cache
def check_paths_once(paths: tuple[SharedPath, ...]) -> None:
    """Checks `paths` once in each worker process, or on every call while the check fails."""
    for path in paths:
        path.check_visible()


@dataclass
class Session:
    timeout: float | None = None  # seconds to wait for nodes; None if the cluster cannot grow
    shared_paths: list[SharedPath] = field(default_factory=list)
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def add_shared_path(self, key: str, location: LocalPath, writable: bool) -> SharedPath:
        probe = location
        if writable:  # a directory with the same name on another disk must not pass
            probe = location / f".ct2-probe-{uuid.uuid4().hex}"
            probe.write(b"")
            self.cleanup.callback(probe.delete)
        self.shared_paths.append(SharedPath(key, location, probe))
        return self.shared_paths[-1]


_sessions = [Session()]


def get_session() -> Session:
    return _sessions[-1]


@contextlib.contextmanager
def open_session(timeout: float | None) -> Iterator[None]:
    _sessions.append(session := Session(timeout))
    with session.cleanup:
        session.cleanup.callback(_sessions.pop)
        yield
