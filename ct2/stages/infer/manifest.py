"""The manifest of a batch: one row per input, with its status, its cause and the model."""

import io
from collections.abc import Iterable, Iterator
from itertools import batched, chain

import pyarrow as pa

from ct2.batch.job import Job, Outcome
from ct2.batch.permissions import restrict_permissions
from ct2.batch.receipts import STORE_NAME
from ct2.data.entry import Entry
from ct2.data.tables import write_row_groups
from ct2.models.directory import ModelDirectory
from ct2.storage import LocalPath, Location

_SCHEMA = pa.schema(dict.fromkeys((*Outcome._fields, "model", "model_digest"), pa.string()))
_ROW_GROUP_SIZE = 50_000


def encode_manifest(outcomes: Iterable[Outcome], model: ModelDirectory) -> bytes:
    constants = model.label, model.spec.digest

    def build_table(rows: tuple[Outcome, ...]) -> pa.Table:
        columns = [*zip(*rows, strict=True), *(pa.repeat(value, len(rows)) for value in constants)]
        return pa.table(columns, schema=_SCHEMA)

    buffer, groups = io.BytesIO(), batched(outcomes, _ROW_GROUP_SIZE, strict=False)
    write_row_groups(buffer, _SCHEMA, map(build_table, groups))
    return buffer.getvalue()


def publish_manifest(job: Job, entries: Iterable[Entry], data: bytes) -> str:
    """Writes the manifest to the destination, and returns its path there. Needs the lock.

    In the receipts' directory, it is neither an input nor an output. Each source has its own.
    """
    name = f"{STORE_NAME}/manifest-{job.selection.id}.parquet"
    path = (job.destination / name).create_temporary_path()
    try:
        path.touch()
        if isinstance(job.destination, LocalPath):
            restrict_permissions(path, chain([job.destination], _iter_name_holders(entries)))
        path.write_bytes(data)
        (job.destination / name).commit(path)
    finally:
        path.unlink(missing_ok=True)
    return name


def _iter_name_holders(entries: Iterable[Entry]) -> Iterator[Location]:
    """Yields the directory or the container that one must read to learn each entry's name."""
    return (entry.file if entry.depth else entry.file.parent for entry in entries)
