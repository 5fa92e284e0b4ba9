"""Parquet tables with a format version in the schema metadata."""

import io
from collections.abc import Iterable
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from ct2.errors import CT2Error, check_format_version
from ct2.storage import Location

FORMAT_VERSION = 1
_VERSION_KEY = b"ct2.format_version"


def write_table(location: Location, table: pa.Table) -> None:
    buffer = io.BytesIO()
    write_row_groups(buffer, table.schema, [table])
    location.write(buffer.getvalue())


def write_row_groups(file: BinaryIO, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    versioned = schema.with_metadata({_VERSION_KEY: str(FORMAT_VERSION)})
    with pq.ParquetWriter(file, versioned, compression="zstd") as writer:
        for table in tables:
            writer.write_table(table)


def read_table(location: Location) -> pa.Table:
    try:
        table = pq.ParquetFile(pa.BufferReader(location.read())).read()
    except ValueError as error:
        raise CT2Error(f"{location} is corrupt: {error}") from None
    version = int((table.schema.metadata or {}).get(_VERSION_KEY, 0))
    check_format_version(version, FORMAT_VERSION, location)
    return table
