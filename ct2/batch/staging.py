"""Writes outputs to temporary files, and commits them under their final names."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ct2.batch.job import Job, Output, Result, Status
from ct2.batch.permissions import restrict_permissions
from ct2.batch.receipts import Receipt, append_receipts
from ct2.errors import CT2Error
from ct2.storage import LocalPath, map_concurrently

CONCURRENT_CHANGE_CAUSE = "another process changed its output during this run"


class DiskFullError(CT2Error):
    """Ends the batch, because every further output would fail too."""


class StagedFile(NamedTuple):
    output: Output
    receipt: Receipt
    path: Path


def get_temporary_path(job: Job, output: Output) -> Path:
    """Also removes what a killed run left there. A run in a parent directory uses another path."""
    return (job.destination / output.name).create_temporary_path(output.name)


def get_current_stamp(job: Job, output: Output) -> str:
    return info.stamp if (info := (job.destination / output.name).get_info()) else ""


def restrict_output(job: Job, output: Output, path: Path) -> None:
    """Limits the permissions of `path` to those of the sources, and of the file it replaces."""
    replaced = [job.destination / output.name] if output.existing_stamp else []
    if isinstance(job.destination, LocalPath):
        restrict_permissions(path, [*(entry.file for entry in output.entries), *replaced])


@contextlib.contextmanager
def open_temporary_file(job: Job, output: Output) -> Iterator[tuple[Path, BinaryIO]]:
    path = None
    try:
        with _detect_full_disk(job):
            path = get_temporary_path(job, output)
            with path.open("w+b") as file:
                restrict_output(job, output, path)
                yield path, file
    except BaseException:
        if path:
            path.unlink(missing_ok=True)
        raise


def commit_files(job: Job, staged: list[StagedFile]) -> list[Result]:
    if staged:
        with _detect_full_disk(job):
            append_receipts(job.destination, [file.receipt for file in staged])
    return list(map_concurrently(job.destination, lambda file: _commit_file(job, *file), staged))


def _commit_file(job: Job, output: Output, receipt: Receipt, path: Path) -> Result:
    try:
        if output.existing_stamp and get_current_stamp(job, output) != output.existing_stamp:
            raise FileExistsError
        with _detect_full_disk(job):
            (job.destination / output.name).commit(path, replace=bool(output.existing_stamp))
        receipt = receipt._replace(output_stamp=get_current_stamp(job, output))
    except OSError as error:
        path.unlink(missing_ok=True)
        is_changed = isinstance(error, FileExistsError)
        return output.build_failure(CONCURRENT_CHANGE_CAUSE if is_changed else str(error))
    return output.build_result(receipt, Status.REPLACED if output.existing_stamp else Status.NEW)


@contextlib.contextmanager
def _detect_full_disk(job: Job) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFullError(f"cannot write to {job.destination}: {error.strerror}") from None
        raise
