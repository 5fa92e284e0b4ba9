"""Lists and reads the images of a Parquet file. A row holds one image, or a list of them."""

import os
from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from ct2.data.containers.content import open_file, open_reader
from ct2.data.containers.limits import MEMBER_BYTES, Budget
from ct2.data.containers.members import build_member, mark_entry
from ct2.data.entry import STORED, Entry, EntryKind, Layer
from ct2.errors import PhotoError
from ct2.images.formats import SUFFIXES, get_format

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

_BINARY_TYPES = ("binary", "large_binary", "binary_view")
_IMAGE_COLUMNS = ("image", "img", "photo", "jpg", "jpeg", "png")
_NAME_COLUMNS = ("path", "file_name", "filename", "name", "key", "__key__")
# pyarrow's errors for damaged data derive from these.
_ERRORS = (ValueError, OSError, NotImplementedError)


class _ImageColumn(NamedTuple):
    name: str
    is_list: bool
    bytes_leaf: str
    path_leaf: str | None  # in a Hugging Face image struct


def iter_parquet_members(container: Entry, file: BinaryIO, budget: Budget) -> Iterator[Entry]:
    """Yields the images of every readable row group, and then raises the first error."""
    parquet = _open_parquet(file)
    if not (column := _find_image_column(parquet)):
        yield mark_entry(container, EntryKind.SKIPPED, "no column holds images")
        return
    if container.depth:  # a member's `offset` is its row group, so a layer holds the file's span
        layer = Layer(STORED, container.offset, container.size)
        container = container._replace(layers=(*container.layers, layer))
    first_row, errors = 0, []
    for group in range(parquet.num_row_groups):
        metadata = parquet.metadata.row_group(group)
        leaves = map(metadata.column, range(metadata.num_columns))
        counts = [leaf.num_values for leaf in leaves if leaf.path_in_schema == column.bytes_leaf]
        budget.charge(max(0, metadata.total_byte_size) + MEMBER_BYTES * max([0, *counts]))
        try:
            names = _name_images(parquet, column, group, first_row)
        except _ERRORS as error:
            names = []
            errors.append(error)
        for index, name in enumerate(names):
            entry = build_member(container, name, group, metadata.total_byte_size // len(names))
            yield entry._replace(kind=EntryKind.PHOTO, cause="", row=index)
        first_row += metadata.num_rows
    if errors:
        raise errors[0]


def read_parquet_images(entries: list[Entry]) -> Iterator[bytes | PhotoError]:
    """Yields the image bytes of `entries`, which must be ascending images of one row group."""
    images = enumerate(_iter_row_group(entries[0]))
    for entry in entries:
        try:
            data = next((data for index, data in images if index == entry.row), None)
        except _ERRORS as error:
            yield PhotoError(f"the Parquet file is damaged ({error})")
        else:
            yield data or PhotoError("the row holds no readable image")


def _iter_row_group(entry: Entry) -> Iterator[bytes | None]:
    span = entry._replace(offset=0, size=entry.layers[-1].size) if entry.layers else None
    with open_file(open_reader(span), span) if span else entry.file.open() as file:
        parquet = _open_parquet(file)
        if column := _find_image_column(parquet):
            yield from chain.from_iterable(_iter_images(parquet, column, entry.offset))


def _open_parquet(file: BinaryIO) -> ParquetFile:
    import pyarrow.parquet as pq

    return pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)


def _find_image_column(parquet: ParquetFile) -> _ImageColumn | None:
    """Returns the first column of images, preferring _IMAGE_COLUMNS, and then single images."""
    import pyarrow as pa

    columns, leaves = [], _list_leaves(parquet)
    for field in parquet.schema_arrow:
        item = field.type
        while isinstance(item, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
            item = item.value_type
        is_struct = isinstance(item, pa.StructType) and "bytes" in item.names
        if str(item.field("bytes").type if is_struct else item) in _BINARY_TYPES:
            own_leaves = [leaf for leaf in leaves if f"{leaf}.".startswith(f"{field.name}.")]
            by_name = {leaf.rpartition(".")[2]: leaf for leaf in reversed(own_leaves)}
            found = (by_name["bytes"], by_name.get("path")) if is_struct else (own_leaves[0], None)
            columns.append(_ImageColumn(field.name, item != field.type, *found))

    def get_rank(column: _ImageColumn) -> tuple[bool, bool]:
        name = column.name.lower().removesuffix("s" * column.is_list)
        return name not in _IMAGE_COLUMNS, column.is_list

    return min(columns, key=get_rank, default=None)


def _name_images(
    parquet: ParquetFile, column: _ImageColumn, group: int, first_row: int
) -> list[str]:
    """An image has its own path, or else its row's name or number and its index in the list."""
    row_names = _read_row_names(parquet, column, group, first_row)
    names = row_names
    if column.is_list:
        if column.path_leaf:
            paths = _iter_rows(parquet, group, column.path_leaf, True, 4096)
        else:
            paths = ([None] * len(row) for row in _iter_images(parquet, column, group))
        names = [
            str(path or f"{os.path.splitext(name)[0] if get_format(name) else name}-{index}")
            for name, row in zip(row_names, paths, strict=True)
            for index, path in enumerate(row)
        ]
    if all(map(get_format, names)):
        return names
    images = chain.from_iterable(_iter_images(parquet, column, group))
    return list(map(_add_suffix, names, images, strict=True))


def _read_row_names(
    parquet: ParquetFile, column: _ImageColumn, group: int, first_row: int
) -> list[str]:
    leaves, values = _list_leaves(parquet), [None] * parquet.metadata.row_group(group).num_rows
    for leaf in (None if column.is_list else column.path_leaf, *_NAME_COLUMNS):
        if leaf in leaves:
            values = [value for [value] in _iter_rows(parquet, group, leaf, False, 4096)]
            if any(values):
                break
    return [str(value or f"{row:09d}") for row, value in enumerate(values, first_row)]


def _list_leaves(parquet: ParquetFile) -> list[str]:
    return [parquet.schema.column(index).path for index in range(len(parquet.schema))]


def _iter_images(parquet: ParquetFile, column: _ImageColumn, group: int) -> Iterator[list[Any]]:
    return _iter_rows(parquet, group, column.bytes_leaf, column.is_list, 16)


def _iter_rows(
    parquet: ParquetFile, group: int, leaf: str, is_list: bool, batch_size: int
) -> Iterator[list[Any]]:
    """Yields the values of each row."""
    for batch in parquet.iter_batches(batch_size, row_groups=[group], columns=[leaf]):
        for value in batch.column(0).to_pylist():
            yield _flatten_value(value) if value or not is_list else []


def _flatten_value(value: Any) -> list[Any]:
    if not isinstance(value, dict | list):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    return [leaf for item in items for leaf in _flatten_value(item)]


def _add_suffix(name: str, data: bytes | None) -> str:
    from ct2.images.read import Photo

    try:
        return name if get_format(name) else name + SUFFIXES[Photo(data or b"").format][0]
    except PhotoError:
        return name
