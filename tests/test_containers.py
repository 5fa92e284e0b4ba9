"""Zip, compressed tar and Parquet sources: their members, damage, limits and cost."""

import bz2
import gzip
import io
import lzma
import random
import tarfile
import zipfile
from compression import zstd

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import create_photo, create_tar, encode_image

from ct2.data import sources
from ct2.data.containers import decompression, listing
from ct2.data.entry import EntryKind
from ct2.data.entry_rows import decode_entries, encode_entries
from ct2.errors import PhotoError
from ct2.storage import LocalPath, parse_location

MEMBERS = {f"d/{n}.jpg": random.Random(n).randbytes(1500) + bytes(500) for n in range(4)}
JPEGS = [encode_image(create_photo(n)) for n in range(4)]
COMPRESSORS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": zstd.compress,
}


class UnseekableFile(io.BytesIO):
    def seek(self, *_):
        raise OSError


def create_zip(members, method=zipfile.ZIP_DEFLATED, streamed=False, zip64=False):
    """With `streamed`, each member's sizes follow its data, as macOS writes them."""
    buffer = UnseekableFile() if streamed else io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, data in members.items():
            with archive.open(name, "w", force_zip64=zip64) as file:
                file.write(data)
    return buffer.getvalue()


def create_gzip_tar(members):
    return gzip.compress(create_tar(members), 1, mtime=0)


def create_parquet(columns, **options):
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer, 2, **options)
    return buffer.getvalue()


def list_entries(path):
    entries = sources.expand_containers(sources.list_files(parse_location(path)))
    return decode_entries(encode_entries(entries))  # as a Ray worker gets them


def read_container(directory, name, content):
    """Returns the readable members, and the causes of the failures."""
    file = parse_location(str(directory / name))
    file.write(content)
    entries = list_entries(str(file))
    assert {entry.file for entry in entries} <= {file}
    photos = [entry for entry in entries if entry.readable]
    results = dict(zip((e.name for e in photos), sources.read_entries(photos), strict=True))
    failures = {e.name: e.cause for e in entries if e.kind is EntryKind.BROKEN}
    failures |= {name: str(data) for name, data in results.items() if isinstance(data, PhotoError)}
    return {name: data for name, data in results.items() if isinstance(data, bytes)}, failures


TAR = create_tar(MEMBERS)
CONTAINERS = {
    "plain.tar": TAR,
    "a.tar.gz": create_gzip_tar(MEMBERS),
    "b.TGZ": gzip.compress(TAR[:3000], mtime=0) + gzip.compress(TAR[3000:], mtime=0),
    "misnamed.tar": create_gzip_tar(MEMBERS),
    "c.tar.bz2": bz2.compress(TAR),
    "d.tar.xz": lzma.compress(TAR),
    "e.tar.zst": zstd.compress(TAR),
    "deflated.zip": create_zip(MEMBERS),
    "stored.zip": create_zip(MEMBERS, zipfile.ZIP_STORED),
    "streamed.zip": create_zip(MEMBERS, streamed=True),
    "zip64.zip": create_zip(MEMBERS, zip64=True),
    "streamed64.zip": create_zip(MEMBERS, zipfile.ZIP_STORED, streamed=True, zip64=True),
    "f.parquet": create_parquet(
        {"images": [[{"bytes": d, "path": n}] for n, d in MEMBERS.items()]}
    ),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_container_is_read_as_a_source_and_in_a_tree(tmp_path, name):
    assert read_container(tmp_path, name, CONTAINERS[name]) == (MEMBERS, {})
    expected = [(f"{name.partition('.')[0]}/{member}", 1) for member in MEMBERS]
    assert [(entry.name, entry.depth) for entry in list_entries(tmp_path)] == expected


WRITERS = {
    "tar": create_tar,
    "tgz": create_gzip_tar,
    "zip": create_zip,
    "ZIP": lambda members: create_zip(members, zipfile.ZIP_STORED),
}


@settings(max_examples=150)
@given(
    st.sampled_from(list(CONTAINERS)),
    st.lists(st.sampled_from(list(WRITERS)), min_size=1, max_size=3),
)
def test_containers_nest_three_deep(tmp_path_factory, name, suffixes):
    content, prefix = CONTAINERS[name], ""
    for suffix in suffixes:
        content, prefix = WRITERS[suffix]({name: content}), f"{name.partition('.')[0]}/{prefix}"
        name = f"outer.{suffix}"
    members, failures = read_container(tmp_path_factory.getbasetemp(), name, content)
    if len(suffixes) < 3:
        assert (members, failures) == ({prefix + n: data for n, data in MEMBERS.items()}, {})
    else:
        assert (members, list(failures.values())) == ({}, ["containers may be nested 3 deep"])


@pytest.mark.parametrize("name", [n for n in CONTAINERS if n.endswith((".tar", "gz", "GZ", "zip"))])
def test_a_cut_container_fails_and_keeps_its_whole_members(tmp_path, name):
    content = CONTAINERS[name]
    size = 6000 if name == "plain.tar" else len(content) * 6 // 10  # inside the third member
    members, failures = read_container(tmp_path, name, content[:size])
    assert members == dict(list(MEMBERS.items())[:2])
    assert list(failures) == [name]
    assert "cut short" in failures[name]


@settings(max_examples=300)
@given(st.sampled_from(list(CONTAINERS)), st.integers(0, 10_000), st.integers(0, 255))
def test_damage_never_raises_and_never_goes_unnoticed(tmp_path_factory, name, offset, mask):
    """A `mask` of 0 cuts the file."""
    content = bytearray(CONTAINERS[name])
    offset %= len(content)
    content[offset] ^= mask
    directory = tmp_path_factory.getbasetemp()
    members, failures = read_container(
        directory, name, bytes(content if mask else content[:offset])
    )
    has_checksum = name not in ("plain.tar", "e.tar.zst", "f.parquet")
    if name.endswith(".zip") or not mask:
        assert set(members.values()) <= set(MEMBERS.values())
    if not failures and (not mask or (has_checksum and not name.endswith(".zip"))):
        assert members == MEMBERS


@pytest.mark.parametrize("filler", [b"x", b"\0"])
def test_the_members_after_a_damaged_tar_header_are_read(tmp_path, filler):
    members, failures = read_container(tmp_path, "a.tar", TAR[:2560] + filler * 512 + TAR[3072:])
    assert list(members) == ["d/0.jpg", "d/2.jpg", "d/3.jpg"]
    assert "byte 2,560" in failures["a.tar"]


def test_a_cut_zip_is_not_mistaken_for_the_zip_inside_it(tmp_path):
    content = create_zip({"a.jpg": b"a", "b.zip": create_zip(MEMBERS)}, zipfile.ZIP_STORED)
    members, failures = read_container(tmp_path, "a.zip", content[:-30])
    assert list(members) == ["a.jpg", *(f"b/{name}" for name in MEMBERS)]
    assert list(failures) == ["a.zip"]


def test_bad_zip_members_fail_alone(tmp_path):
    content = bytearray(CONTAINERS["stored.zip"])
    content[content.index(MEMBERS["d/1.jpg"])] ^= 1
    content[content.rindex(b"PK\1\2") + 8] |= 1
    members, failures = read_container(tmp_path, "a.zip", bytes(content))
    assert list(members) == ["d/0.jpg", "d/2.jpg"]
    assert "CRC" in failures["d/1.jpg"]
    assert "encrypted" in failures["d/3.jpg"]


def test_zip_names_are_decoded_and_stay_inside_the_destination(tmp_path):
    names = ["..\\..\\a.jpg", "/b.jpg", "dir\\", "写真.jpg", "cafX.jpg", "naYYve.jpg"]
    content = create_zip(dict.fromkeys(names, b"x"))
    content = content.replace(b"cafX", b"caf\x82").replace(b"naYY", "naï".encode())
    expected = ["__/__/a.jpg", "b.jpg", "写真.jpg", "café.jpg", "naïve.jpg"]
    assert list(read_container(tmp_path, "a.zip", content)[0]) == expected


def test_a_zip_does_not_rename_the_photos_of_its_directory(tmp_path):
    for name, content in {"a.zip": create_zip({"1.jpg": b"zip"}), "a/1.jpg": b"file"}.items():
        parse_location(tmp_path / name).write(content)
    assert {e.name: e.depth for e in list_entries(tmp_path)} == {"a/1.jpg": 0, "a/1~2.jpg": 1}


ZEROS = bytes(4 << 20)
BOMBS = {
    "member.zip": lambda: create_zip(MEMBERS | {"bomb.jpg": ZEROS}),
    "member.tgz": lambda: gzip.compress(create_tar(MEMBERS | {"bomb.jpg": ZEROS})),
    "padding.tar.xz": lambda: lzma.compress(TAR + ZEROS),
    "count.tar.xz": lambda: lzma.compress(create_tar([*MEMBERS.items(), *[("a", b"")] * 2000])),
    "nested.tar": lambda: create_tar(
        MEMBERS
        | {f"{n}.tar": zstd.compress(create_tar({"a.bin": ZEROS[: 1 << 19]})) for n in range(40)}
    ),
    "rows.parquet": lambda: create_parquet(
        {"image": [*MEMBERS.values(), ZEROS], "path": [*MEMBERS, "bomb.jpg"]}, compression="zstd"
    ),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_decompression_bomb_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(listing, "EXTRA_BYTES", 1 << 20)
    members, failures = read_container(tmp_path, name, BOMBS[name]())
    assert members.items() >= MEMBERS.items()
    assert "bomb.jpg" not in members
    assert ["decompression bomb" in cause for cause in failures.values()] == [True]


def test_an_oversized_tar_header_is_not_loaded(tmp_path):
    header = tarfile.TarInfo("a")
    header.type, header.size = tarfile.GNUTYPE_LONGNAME, 1 << 29
    assert "header of 536,870,912" in read_container(tmp_path, "a.tar", header.tobuf())[1]["a.tar"]


@pytest.fixture
def small_blocks(monkeypatch):
    for name in ("_BLOCK_BYTES", "_INPUT_BYTES", "_REQUEST_BYTES"):
        monkeypatch.setattr(decompression, name, 1024)


@pytest.mark.parametrize(
    ("codec", "order"), [("gzip", "shuffled"), *((codec, "swapped") for codec in COMPRESSORS)]
)
def test_chunks_do_not_decompress_a_tar_from_its_start(
    tmp_path, monkeypatch, small_blocks, codec, order
):
    members = {f"{n}.jpg": random.Random(n).randbytes(4000) for n in range(400)}
    size = (tmp_path / "a.tar").write_bytes(COMPRESSORS[codec](create_tar(members)))
    sizes, read = [], LocalPath.read
    monkeypatch.setattr(LocalPath, "read", lambda *args: sizes.append(args[2]) or read(*args))
    chunks = list(sources.chunk_entries(list_entries(tmp_path / "a.tar"), 8))
    if order == "shuffled":
        random.Random(0).shuffle(chunks)
    else:
        chunks[::2], chunks[1::2] = chunks[1::2], chunks[::2]
    for chunk in chunks:
        assert list(sources.read_entries(chunk)) == [members[entry.name] for entry in chunk]
    assert size < sum(sizes) < 4 * size  # starting anew for each chunk would read 25 times as much


@given(
    st.sampled_from(list(COMPRESSORS)),
    st.sampled_from([0, 1024, 40_960, 50_001]),
    st.lists(st.tuples(st.integers(0, 60_000), st.integers(0, 5000)), max_size=30),
)
def test_a_decompressed_stream_is_read_at_any_offset(codec, size, spans):
    data = (random.Random(0).randbytes(20_000) + bytes(40_000))[:size]
    content = COMPRESSORS[codec](data[:3000]) + COMPRESSORS[codec](data[3000:]) + bytes(8)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "_BLOCK_BYTES": 1024,
            "_INPUT_BYTES": 100,
            "_MAX_CHECKPOINTS": 4,
        }.items():
            patch.setattr(decompression, name, value)
        stream = decompression.DecompressedStream(
            lambda start, n: content[start : start + n], codec
        )
        assert [stream.read(*span) for span in spans] == [data[o : o + n] for o, n in spans]
    assert not stream.error


def create_structs(*paths):
    return [{"bytes": data, "path": path} for data, path in zip(JPEGS, paths, strict=True)]


@pytest.mark.parametrize(
    ("items", "extra_columns", "expected"),
    [
        (JPEGS, {}, ["000000000-0.jpg", "000000000-1.jpg", "000000000-2.jpg", "000000003-0.jpg"]),
        (
            JPEGS,
            {"id": [b"x"] * 4, "name": ["a.jpg", "b", "c", "d"]},
            ["a-0.jpg", "a-1.jpg", "a-2.jpg", "d-0.jpg"],
        ),
        (
            create_structs("a.jpg", None, "../b", "a.jpg"),
            {},
            ["a.jpg", "000000000-1.jpg", "__/b.jpg", "a~2.jpg"],
        ),
    ],
)
@pytest.mark.parametrize("list_type", [pa.list_, pa.large_list])
def test_each_image_of_a_parquet_list_has_its_own_name(
    tmp_path, items, extra_columns, expected, list_type
):
    column = pa.array([items[:3], [], None, items[3:]], list_type(pa.array(items).type))
    content = create_parquet(extra_columns | {"images": column})
    assert read_container(tmp_path, "a.parquet", content) == (
        dict(zip(expected, JPEGS, strict=True)),
        {},
    )
