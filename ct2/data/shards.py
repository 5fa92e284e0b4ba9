"""WebDataset tar shards: written atomically and reproducibly, and read by manifest offsets."""

import io
import json
import tarfile
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from ct2.data.captioned import unpack_captions
from ct2.errors import CT2Error
from ct2.storage import Location, map_concurrently

REBUILD = "run `ct2 shard` to rebuild it"


class Span(NamedTuple):
    """The byte range and CRC-32 of a photo's JPEG in a shard."""

    shard: str  # relative to workdir
    offset: int
    size: int
    crc: int


class Member(NamedTuple):
    content: str
    name: str
    captions: str  # JSON; see `unpack_captions`
    span: Span


def read_spans(workdir: Location, spans: Sequence[Span]) -> list[bytes]:
    def read_span(span: Span) -> bytes:
        try:
            data = (workdir / span.shard).read(span.offset, span.size)
        except FileNotFoundError:
            data = b""
        if len(data) != span.size or zlib.crc32(data) != span.crc:
            raise CT2Error(f"{workdir / span.shard} is corrupt; delete it, and {REBUILD}")
        return data

    return list(map_concurrently(workdir, read_span, spans))


def write_shard(workdir: Location, shard: str, members: Sequence[Member]) -> tuple[list[int], int]:
    """Returns each JPEG's offset and the shard size. Keys are hashes: WebDataset forbids dots."""
    buffer, offsets = io.BytesIO(), []
    jpegs = read_spans(workdir, [member.span for member in members])
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for member, jpeg in zip(members, jpegs, strict=True):
            metadata: dict[str, object] = {"name": member.name}
            if member.captions:
                metadata["captions"] = [c._asdict() for c in unpack_captions(member.captions)]
            offsets.append(add_sample(tar, member.content, ".jpg", jpeg, metadata))
    (workdir / shard).write(buffer.getvalue())
    return offsets, buffer.tell()


def add_sample(
    tar: tarfile.TarFile, key: str, suffix: str, photo: bytes, metadata: dict[str, object]
) -> int:
    offset = tar.offset + tarfile.BLOCKSIZE
    for name, data in ((key + suffix, photo), (f"{key}.json", json.dumps(metadata).encode())):
        info = tarfile.TarInfo(name)  # no mtime or owner, for reproducible bytes
        info.size = len(data)
        tar.addfile(info, io.BytesIO(data))
    return offset


def find_damaged_shards(workdir: Location, sizes: dict[str, int]) -> list[str]:
    """Returns the shards that are missing, or whose size differs from `sizes`."""
    infos = map_concurrently(workdir, lambda shard: (workdir / shard).get_info(), sizes)
    actual_sizes = [info.size if info else None for info in infos]
    return [shard for shard, size in zip(sizes, actual_sizes, strict=True) if size != sizes[shard]]


def check_shards(workdir: Location, sizes: dict[str, int]) -> None:
    if damaged := find_damaged_shards(workdir, sizes):
        raise CT2Error(f"the shard {workdir / damaged[0]} is truncated or missing; {REBUILD}")
