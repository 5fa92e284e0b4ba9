"""Planning on disk gives the results of planning in memory, in memory that does not grow."""

import tracemalloc
from collections import Counter
from itertools import batched
from operator import itemgetter
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import create_job

from benchmarks.driver import simulate_files, write_no_outputs
from ct2.batch.naming import propose_names
from ct2.batch.options import BatchOptions
from ct2.batch.planning import plan_outputs
from ct2.batch.run import run_batch
from ct2.batch.selection import list_input_files
from ct2.data import spool
from ct2.data.entry import Entry, EntryKind, Layer
from ct2.data.entry_rows import pack_entries, unpack_entries
from ct2.data.names import deduplicate_names
from ct2.data.sources import spool_members
from ct2.data.spool import Codec, Spool
from ct2.stages.infer.manifest import encode_manifest
from ct2.storage import LocalPath, parse_location

ROWS = st.lists(st.tuples(st.integers(0, 9), st.text(st.characters(), max_size=3)), max_size=40)
PARTS = st.lists(st.sampled_from(["~2", "~3", ".jpg", ".JPEG", ".png", ".dng", ".1"]), max_size=3)
NAMES = st.lists(st.builds(lambda a, b: a + "".join(b), st.sampled_from("aAb"), PARTS), max_size=20)


def limit_spools(buffer_bytes=1000, block_bytes=1):
    return patch.multiple(spool, _BUFFER_BYTES=buffer_bytes, _BLOCK_BYTES=block_bytes)


def create_entries(names):
    return [Entry(name, LocalPath(f"/in/{name}"), "", 0, 0, EntryKind.PHOTO) for name in names]


@given(ROWS, ROWS, st.sampled_from([1, 1000, 10**6]), st.sampled_from([1, 500]))
def test_spools_sort_stably_and_join_by_key(left, right, buffer_bytes, block_bytes):
    get_key = itemgetter(0)
    with limit_spools(buffer_bytes, block_bytes):
        first, second = (Spool(Codec(tuple, tuple), rows, get_key) for rows in (left, right))
        assert (list(first), len(first)) == (sorted(left, key=get_key), len(left))
        batches = list(first.join(second))
        assert [row for batch, _ in batches for row in batch] == list(first)
    for batch, matches in batches:
        keys = set(map(get_key, batch))
        assert len(batch) == sum(key in keys for key, _ in left)
        assert matches == sorted((row for row in right if row[0] in keys), key=get_key)


@given(NAMES, st.sampled_from([None, "png"]))
def test_names_assigned_by_key_equal_those_assigned_together(tmp_path_factory, names, format):
    job = create_job(tmp_path_factory.getbasetemp() / "unwritten", BatchOptions(format=format))
    with limit_spools():
        entries = list(spool_members(create_entries(names)))
        assert [entry.name for entry in entries] == deduplicate_names(names)
        actual = [output.name for output in plan_outputs(job, entries)[0]]
    assert actual == propose_names(entries, job.options.suffix)


def test_packed_entries_keep_every_field():
    file, layers = parse_location("s3://key:secret@bucket/a%20b.zip?region=x"), (Layer("z", 1, 2),)
    entries = [
        Entry("a", file, "stamp", 1, 2, EntryKind.UNNAMED, "cause", 3, 4, "\ud800", layers, 5, "b"),
        Entry("b", LocalPath("/\udcff"), "", 0, 0, EntryKind.PHOTO),
    ]
    assert list(unpack_entries(pack_entries(entries))) == entries


@pytest.fixture
def small_buffers(monkeypatch):
    monkeypatch.setattr("ct2.batch.receipts._ROWS_PER_FILE", 100)
    monkeypatch.setattr("ct2.stages.infer.manifest._ROW_GROUP_SIZE", 100)
    with limit_spools(100_000, 4000):
        yield


def measure_resumed_batch(directory, count):
    """Returns the peak bytes of a batch of `count` simulated photos, of which 90% are done."""
    directory.mkdir()
    job, done_count = create_job(directory), count * 9 // 10
    model = SimpleNamespace(label="model", spec=SimpleNamespace(digest="digest"))

    def write_outputs(outputs):
        chunks = batched(outputs, 32, strict=False)
        return (result for chunk in chunks for result in write_no_outputs(job, chunk, None))

    def run_job(*counts):
        with simulate_files(directory, *counts):
            entries = spool_members(list_input_files(parse_location(directory / "in"), ()))
            outcomes = run_batch(job, entries, write_outputs)
        assert encode_manifest(outcomes, model)
        return Counter(outcome.status for outcome in outcomes)

    assert run_job(done_count, 0) == {"new": done_count}
    tracemalloc.start()
    try:
        assert run_job(count, done_count) == {"unchanged": done_count, "new": count - done_count}
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_the_driver_needs_few_bytes_per_photo(small_buffers, tmp_path):
    """4 GB for 10 million photos leaves 300 bytes each, after the imports."""
    small, large = (measure_resumed_batch(tmp_path / str(count), count) for count in (1000, 4000))
    assert (large - small) / 3000 < 150
