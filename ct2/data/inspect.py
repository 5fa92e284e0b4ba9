"""The first sharding pass: decodes each photo once, and stages its JPEG for the shuffle."""

import io
import zlib
from typing import Any

import pyarrow as pa

from ct2.data import sources
from ct2.data.entry import Entry, EntryKind
from ct2.data.manifest import REJECTED, SKIPPED, to_table
from ct2.data.prepare import prepare_photo
from ct2.data.tables import read_table, write_table
from ct2.errors import PhotoError
from ct2.images.read import UnknownFormatError
from ct2.storage import Location


def inspect_photos(
    workdir: Location, staging: str, source: str, max_side: int, entries: list[Entry]
) -> pa.Table:
    """Stages `entries` in one file and returns their manifest rows. A rerun reuses both."""
    shard = f"{staging}/{source}-{sources.fingerprint_entries(entries)}"
    if (table_path := workdir / f"{shard}.parquet").get_info():
        return read_table(table_path)
    buffer, rows = io.BytesIO(), []
    for entry, data in zip(entries, sources.read_entries(entries), strict=True):
        row: dict[str, Any] = {"source": source, "name": entry.name, "stamp": entry.stamp}
        try:
            if isinstance(data, PhotoError):
                raise data
            fields = prepare_photo(data, max_side)._asdict()
        except PhotoError as error:
            if entry.kind is EntryKind.UNNAMED and isinstance(error, UnknownFormatError):
                row |= {"status": SKIPPED, "cause": "not a photo"}
            else:
                row |= {"status": REJECTED, "cause": f"unreadable: {error}"}
        else:
            jpeg = fields.pop("jpeg")
            row |= fields | {"shard": shard, "offset": buffer.tell(), "crc": zlib.crc32(jpeg)}
            row["size"] = buffer.write(jpeg)
        rows.append(row)
    table = to_table(rows)
    (workdir / shard).write(buffer.getvalue())
    write_table(table_path, table)
    return table
