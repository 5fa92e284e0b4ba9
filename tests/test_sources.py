"""Sources, storage, the manifest and shards, without Ray."""

import io
import os
import runpy

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import ROOT, create_job, create_photo, create_tar, encode_image

from ct2.batch.options import BatchOptions
from ct2.batch.planning import plan_outputs
from ct2.data import sources
from ct2.data.entry import Entry, EntryKind, Layer, sanitize_name
from ct2.data.entry_rows import decode_entries, encode_entries
from ct2.data.prepare import decode_jpeg, prepare_photo
from ct2.errors import UsageError, redact_credentials
from ct2.storage import LocalPath, S3Path, location_from_uri, parse_location

JPEGS = {f"n{i}.JPEG": encode_image(create_photo(i)) for i in range(3)}


def read_photos(path):
    entries = [
        e for e in sources.expand_containers(sources.list_files(parse_location(path))) if e.readable
    ]
    return {e.name: data for e, data in zip(entries, sources.read_entries(entries), strict=True)}


def test_nested_tars_are_read_without_extraction(tmp_path):
    (tmp_path / "train.tar").write_bytes(
        create_tar({f"n0{i}.tar": create_tar(JPEGS) for i in (1, 2)})
    )
    expected = {f"n0{i}/{name}": data for i in (1, 2) for name, data in JPEGS.items()}
    assert read_photos(tmp_path / "train.tar") == expected


def test_brace_pattern_selects_webdataset_shards(tmp_path):
    for index in range(3):
        members = {"k.jpg": JPEGS[f"n{index}.JPEG"], "k.cls": b"7"}
        (tmp_path / f"s-{index:03d}.tar").write_bytes(create_tar(members))
    assert list(read_photos(tmp_path / "s-{000..001}.tar")) == ["s-000/k.jpg", "s-001/k.jpg"]
    with pytest.raises(UsageError, match=r"s-003\.tar does not exist"):
        read_photos(tmp_path / "s-{000..003}.tar")


@pytest.mark.parametrize("nested", [False, True])
def test_parquet_image_column_is_read(tmp_path, nested):
    column = [{"bytes": data, "path": name} if nested else data for name, data in JPEGS.items()]
    pq.write_table(pa.table({"label": [1, 2, 3], "image": column}), tmp_path / "a.parquet", 2)
    assert list(read_photos(tmp_path / "a.parquet").values()) == list(JPEGS.values())


def test_s3_and_local_sources_give_identical_outputs(tmp_path, monkeypatch, tiny_model, run_cli):
    source = tmp_path / "in"
    source.mkdir()
    for index in range(20):
        create_photo(index).save(source / f"{index}.jpg")
    (source / "a.tar").write_bytes(create_tar({"b.tar": create_tar(JPEGS)}))
    pq.write_table(pa.table({"image": list(JPEGS.values())}), source / "c.parquet", 2)
    run_cli("colorize", source, "-o", tmp_path / "out", "--recolor", "--model", tiny_model)

    with runpy.run_path(ROOT / "infra/rehearsal.py")["Rehearsal"](tmp_path / "s3") as services:
        for name, value in services.up("s3").env.items():
            if name.startswith("AWS_"):
                monkeypatch.setenv(name, value)
        for path in source.iterdir():
            services.s3().upload_file(path, "ct2", f"in/{path.name}")
        command = (
            "colorize",
            "s3://ct2/in",
            "-o",
            "s3://ct2/out",
            "--recolor",
            "--model",
            tiny_model,
        )
        assert "26 new" in run_cli(*command)
        assert "26 unchanged" in run_cli(*command)
        assert read_photos("s3://ct2/out") == read_photos(tmp_path / "out")


@given(st.integers(1, 4607))
def test_tar_truncated_at_any_offset_is_reported_broken(tmp_path_factory, size):
    path = tmp_path_factory.getbasetemp() / "cut.tar"
    for length in (size, size // 512 * 512):
        path.write_bytes(create_tar(dict.fromkeys(JPEGS, b"x" * 1000))[:length])
        assert (
            sources.expand_containers(sources.list_files(parse_location(path)))[-1].kind
            is EntryKind.BROKEN
        )


@given(st.lists(st.text("aA./\\é", max_size=5), max_size=12), st.sampled_from([None, ".png"]))
def test_output_names_are_unique_and_inside_the_output_directory(tmp_path_factory, stems, suffix):
    names = sources.deduplicate_names(
        [sanitize_name(s + extension) for s in stems for extension in (".jpg", ".png", "")]
    )
    job = create_job(tmp_path_factory.getbasetemp() / "unwritten", BatchOptions(format=suffix))
    entries = [Entry(name, LocalPath("/in"), "", 0, 0, EntryKind.PHOTO) for name in names]
    outputs = [output.name for output in plan_outputs(job, entries)[0]]
    assert len({name.casefold() for name in outputs}) == len(names)
    assert not any(name.startswith("/") or ".." in name.split("/") for name in outputs)


def test_prepare_photo_reencodes_only_when_needed():
    jpeg, exif = encode_image(create_photo()), Image.Exif()
    exif[274] = 6
    assert prepare_photo(jpeg, 512).jpeg == jpeg
    assert decode_jpeg(prepare_photo(jpeg, 36).jpeg).shape == (36, 48, 3)
    assert decode_jpeg(prepare_photo(encode_image(create_photo(), exif=exif), 512).jpeg).shape == (
        96,
        72,
        3,
    )
    for encoded in (
        encode_image(create_photo().convert("CMYK"), quality=98),
        encode_image(create_photo(), "PNG"),
    ):
        assert (
            np.abs(decode_jpeg(prepare_photo(encoded, 512).jpeg) - np.int16(create_photo())).mean()
            < 4
        )
    transparent = prepare_photo(encode_image(Image.new("RGBA", (8, 8)), "PNG"), 512)
    assert np.asarray(Image.open(io.BytesIO(transparent.jpeg))).min() == 255


URI_TEXT = st.lists(st.sampled_from([*"a/?@%:#&=~ .é\n", "%2F", "://"])).map("".join)


@given(URI_TEXT, URI_TEXT, URI_TEXT)
def test_to_uri_round_trips_any_path(path, login, options):
    local = parse_location(f"/./{path}".replace("://", ":"))
    assert parse_location(local.to_uri()) == local
    for location in (LocalPath(f"/{path}\udcff"), S3Path(f"bucket/{path}", login, options)):
        assert location_from_uri(location.to_uri()) == location


LOCATIONS = st.one_of(
    st.binary().map(lambda path: LocalPath(os.fsdecode(b"/\xff" + path))),  # not UTF-8
    st.builds(S3Path, URI_TEXT.map("bucket/{}".format), URI_TEXT, URI_TEXT),
)
INDICES = st.integers(0, 2**63 - 1)
ENTRIES = st.builds(
    Entry,
    name=st.binary().map(os.fsdecode).map(sanitize_name),
    file=LOCATIONS,
    stamp=st.text(),
    offset=INDICES,
    size=st.integers(-1, 2**63 - 1),
    kind=st.sampled_from(EntryKind),
    cause=st.text(),
    row=st.none() | INDICES,
    layers=st.lists(st.builds(Layer, st.text(), INDICES, INDICES), max_size=3).map(tuple),
    crc=st.none() | st.integers(0, 2**32 - 1),
    depth=st.integers(0, 9),
    caption=st.lists(st.text() | st.sampled_from(["\ud83d", "\ude00", "\udcff"])).map("".join),
)


@given(st.lists(ENTRIES, max_size=5))
def test_entries_round_trip_through_arrow(entries):
    assert decode_entries(encode_entries(entries)) == entries


def test_to_uri_includes_credentials_and_options():
    uri = "s3://key:secret@bucket/a/b.jpg?region=x"
    assert parse_location(uri).to_uri() == uri


@pytest.mark.parametrize(
    "uri",
    [
        "s3://key:hunter/2@bucket/a",
        "postgresql+psycopg://me:hun@ter2@db/mlflow",
        "https://hunter2@host",
        "s3://bucket/a?secret_key=hunter2&region=x",
    ],
)
def test_uri_credentials_are_redacted(uri):
    assert "ter" not in redact_credentials(f"cannot open {uri} today")
