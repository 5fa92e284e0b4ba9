"""Lists the members of any container, and of the containers inside it."""

import sys
from collections.abc import Iterator
from struct import error as struct_error

from ct2.data.containers.content import open_file, open_layer, open_reader, slice_reader
from ct2.data.containers.decompression import DecompressedStream, Reader, detect_codec
from ct2.data.containers.limits import EXTRA_BYTES, MAX_DEPTH, MAX_RATIO, Budget, ExpansionError
from ct2.data.containers.members import mark_entry
from ct2.data.containers.parquet import iter_parquet_members
from ct2.data.containers.tar import iter_tar_members
from ct2.data.containers.zip import iter_zip_members
from ct2.data.entry import Entry, EntryKind, Layer

_DAMAGE_ERRORS = (
    ValueError,
    OSError,
    OverflowError,
    NotImplementedError,
    RecursionError,
    struct_error,
)


def iter_members(container: Entry) -> Iterator[Entry]:
    """Yields the members. For a corrupt container, a BROKEN entry follows those readable.

    The plain tars in a plain tar are returned unexpanded, so that a cluster lists them in parallel.
    """
    # Those inner tars share the file's EXTRA_BYTES in proportion to their sizes.
    info = container.file.get_info() if container.depth else None
    share = container.size / max(1, info.size) if info else 1
    budget = Budget(MAX_RATIO * container.size + int(share * EXTRA_BYTES))
    try:
        yield from _expand_container(container, open_reader(container), budget)
    except ExpansionError as error:
        yield mark_entry(container, EntryKind.BROKEN, str(error))


def _expand_container(container: Entry, reader: Reader, budget: Budget) -> Iterator[Entry]:
    """`reader` reads the stream that `container.offset` refers to."""
    if container.depth >= MAX_DEPTH:
        yield mark_entry(container, EntryKind.BROKEN, f"containers may be nested {MAX_DEPTH} deep")
        return
    try:
        span = slice_reader(reader, container.offset, container.size)
        if codec := detect_codec(span(0, 16)):
            yield from _expand_compressed_tar(container, span, codec, budget)
        else:
            yield from _expand_members(container, reader, budget)
    except _DAMAGE_ERRORS as error:
        cause = f"the {container.kind.value} file is cut short, damaged or unreadable ({error})"
        yield mark_entry(container, EntryKind.BROKEN, cause.encode(errors="replace").decode())


def _expand_compressed_tar(
    container: Entry, span: Reader, codec: str, budget: Budget
) -> Iterator[Entry]:
    stream = DecompressedStream(span, codec, budget)
    layers = (*container.layers, Layer(codec, container.offset, container.size))
    tar = container._replace(kind=EntryKind.TAR, layers=layers, offset=0, size=sys.maxsize)
    try:
        yield from _expand_members(tar, stream.read, budget)
    except ValueError as error:
        raise ValueError(stream.error or error) from None
    stream.read(sys.maxsize, 1)  # the checksum is at the end
    if stream.error:
        raise ValueError(stream.error)


def _expand_members(container: Entry, reader: Reader, budget: Budget) -> Iterator[Entry]:
    file, iter_entries = open_file(reader, container), iter_tar_members
    if container.kind is EntryKind.PARQUET:
        iter_entries = iter_parquet_members
    elif container.kind is EntryKind.ZIP:
        iter_entries = iter_zip_members
    for member in iter_entries(container, file, budget):
        if not member.is_container or _is_plain_tar(member, reader):
            yield member
        elif member.owns_last_layer:
            member_reader = open_layer(reader, member.layers[-1], budget)
            yield from _expand_container(member, member_reader, budget)
        else:
            yield from _expand_container(member, reader, budget)


def _is_plain_tar(member: Entry, reader: Reader) -> bool:
    if member.kind is not EntryKind.TAR or member.layers:
        return False
    return not detect_codec(reader(member.offset, 16))
