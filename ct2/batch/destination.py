"""Checks that a destination is writable, and allows one run at a time in a local one."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from ct2.batch.receipts import STORE_NAME
from ct2.console import print_message
from ct2.errors import CT2Error
from ct2.storage import PARTIAL_SUFFIX, LocalPath, Location


def check_writable(directory: Location) -> None:
    """Creates nothing that remains, so that a later usage error leaves no directory."""
    if not isinstance(directory, LocalPath):
        with _translate_errors(directory):
            (probe := directory / STORE_NAME / f"{uuid.uuid4().hex}{PARTIAL_SUFFIX}").write(b"")
            probe.delete()
        return
    path = Path(directory.path)
    existing = next(ancestor for ancestor in (path, *path.parents) if os.path.exists(ancestor))
    if not existing.is_dir():
        raise CT2Error(f"cannot write to {directory}: {existing} is not a directory")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise CT2Error(f"cannot write to {directory}: {existing} is read-only")


@contextlib.contextmanager
def lock_destination(directory: Location) -> Iterator[None]:
    """Waits for any other run in `directory`. On S3, conditional writes separate the runs."""
    if not isinstance(directory, LocalPath):
        yield
        return
    store = Path(directory.path, STORE_NAME)
    with _translate_errors(directory):
        if not store.is_dir():
            store.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(PermissionError):  # everyone who writes outputs needs it
                shutil.copymode(directory.path, store)
        lock = filelock.FileLock(store / "lock", mode=store.stat().st_mode & 0o666)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            print_message(f"waiting for another run that writes to {directory}")
            lock.acquire()
    try:
        for orphan in store.glob(f"*{PARTIAL_SUFFIX}"):  # of a killed run
            with contextlib.suppress(PermissionError):
                orphan.unlink()
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _translate_errors(directory: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CT2Error(f"cannot write to {directory}: {error.strerror or error}") from None
