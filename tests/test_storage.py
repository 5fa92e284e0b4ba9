"""Atomic writes on disk and on S3, and walking a directory tree."""

import errno
import itertools
import os
import random
import runpy
import signal
import threading
import time
import tracemalloc

import pytest
from botocore.awsrequest import AWSResponse
from botocore.exceptions import EndpointConnectionError
from support import ROOT, create_photo, encode_image, write_scenes
from test_containers import CONTAINERS, MEMBERS, read_container

from ct2 import Colorizer
from ct2.batch.job import Job
from ct2.batch.options import BatchOptions
from ct2.batch.run import run_batch
from ct2.batch.selection import Selection
from ct2.batch.worker import write_outputs
from ct2.data import sources
from ct2.data.entry import EntryKind
from ct2.data.sources import list_files
from ct2.errors import UsageError
from ct2.storage import parse_location, s3_clients, s3_errors, s3_upload

PART_BYTES = 5 << 20  # the least that S3 accepts
LARGE = random.Random(0).randbytes(2 * PART_BYTES + 1)


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    rehearsal = runpy.run_path(ROOT / "infra/rehearsal.py")["Rehearsal"]
    with rehearsal(tmp_path_factory.mktemp("s3")) as services:
        yield services.up("s3")


@pytest.fixture
def bucket(services, monkeypatch, tmp_path):
    """A new prefix in the bucket, with new clients."""
    for name, value in services.env.items():
        if name.startswith("AWS_"):
            monkeypatch.setenv(name, value)
    monkeypatch.setattr(s3_upload, "_PART_BYTES", PART_BYTES)
    clients = s3_clients.get_filesystem, s3_clients.get_client
    for create_client in clients:
        create_client.cache_clear()
    yield parse_location(f"s3://ct2/{tmp_path.name}")
    for create_client in clients:
        create_client.cache_clear()
    assert not services.s3().list_multipart_uploads(Bucket="ct2").get("Uploads")


def register_handler(event, handler):
    s3_clients.get_client("ct2", "", "").meta.events.register(event, handler)


def build_error_response(status, code):
    response = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return AWSResponse("", status, {}, None), response


def commit_bytes(target, data, **options):
    path = target.create_temporary_path()
    path.write_bytes(data)
    try:
        target.commit(path, **options)
        assert not path.exists()
    finally:
        path.unlink(missing_ok=True)


def check_conditional_commit(target, data):
    commit_bytes(target, data, replace=False)
    with pytest.raises(FileExistsError):
        commit_bytes(target, data[::-1], replace=False)
    assert target.read() == data
    commit_bytes(target, data[::-1])
    assert target.read() == data[::-1]


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_a_local_commit_can_refuse_to_replace(tmp_path, monkeypatch, has_hard_links):
    def refuse_link(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    if not has_hard_links:
        monkeypatch.setattr(os, "link", refuse_link)
    check_conditional_commit(parse_location(tmp_path / "a"), b"abc")
    path = (target := parse_location(tmp_path / "b")).create_temporary_path("key")
    assert path == parse_location(tmp_path / "c").create_temporary_path("key")
    assert path != target.create_temporary_path()
    path.touch(0o400)
    target.commit(path, replace=False)
    assert (tmp_path / "b").stat().st_mode & 0o777 == 0o400
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]


@pytest.mark.parametrize("data", [b"abc", LARGE], ids=["single", "multipart"])
@pytest.mark.parametrize("has_conditions", [True, False])
def test_an_s3_commit_can_refuse_to_replace(bucket, data, has_conditions):
    def refuse_condition(params, **_):
        if "If-None-Match" in params["headers"] and not has_conditions:
            return build_error_response(501, "NotImplemented")

    register_handler("before-call.s3", refuse_condition)
    check_conditional_commit(bucket / "a b+é.gz", data)


def refuse_connection(**_):
    raise EndpointConnectionError(endpoint_url="")


def press_ctrl_c(**_):
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.mark.parametrize("write", [commit_bytes, lambda target, data: target.write(data)])
@pytest.mark.parametrize(
    ("event", "handler", "error"),
    [
        ("before-call.s3.UploadPart", refuse_connection, OSError),
        ("before-call.s3.CompleteMultipartUpload", refuse_connection, OSError),
        ("after-call.s3.CreateMultipartUpload", press_ctrl_c, KeyboardInterrupt),
        ("before-call.s3.UploadPart", press_ctrl_c, KeyboardInterrupt),
    ],
)
def test_a_failed_upload_keeps_the_previous_object(bucket, write, event, handler, error):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    calls = itertools.count()
    (bucket / "a").write(b"previous")
    register_handler(event, lambda **_: None if next(calls) else handler())
    with pytest.raises(error):
        write(bucket / "a", LARGE)
    assert (bucket / "a").read() == b"previous"


def test_a_commit_to_s3_does_not_load_the_file(bucket, monkeypatch):
    monkeypatch.setattr(s3_upload, "_THREAD_COUNT", 1)
    path = (bucket / "a").create_temporary_path()
    os.truncate(path, 8 * PART_BYTES)
    (bucket / "a").write(b"")  # creates the client
    tracemalloc.start()
    try:
        (bucket / "a").commit(path)
        assert tracemalloc.get_traced_memory()[1] < 4 * PART_BYTES
    finally:
        tracemalloc.stop()
    assert (bucket / "a").get_info().size == 8 * PART_BYTES


def test_the_client_uses_the_endpoint_and_credentials_of_the_uri(bucket, services, monkeypatch):
    for name in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    options = f"endpoint_override=127.0.0.1:{services.ports['s3']}&scheme=http"
    client = s3_clients.get_client("ct2", "key:se%2Fcret", options)
    assert client.meta.endpoint_url == services.env["AWS_ENDPOINT_URL"]
    requests = []
    client.meta.events.register("before-send", lambda request, **_: requests.append(request))
    target = parse_location(f"s3://key:se%2Fcret@{bucket.path}/a?{options}")
    target.write(b"abc")
    assert target.read() == b"abc"
    assert b"Credential=key/" in requests[0].headers["Authorization"]


@pytest.mark.parametrize("uri", ["s3:///runs/main", "s3://", "s3://key:secret@/runs"])
def test_an_empty_bucket_name_is_rejected(uri):
    with pytest.raises(UsageError, match="the bucket name is empty") as raised:
        parse_location(uri)
    assert "secret" not in str(raised.value)


def test_a_read_from_s3_is_one_request_and_equals_a_local_read(bucket, tmp_path):
    remote, local, operations = bucket / "a", parse_location(tmp_path / "a"), []
    register_handler("before-call.s3", lambda model, **_: operations.append(model.name))
    for data in (b"", b"0123456789"):
        remote.write(data)
        local.write(data)
        for offset, size in itertools.product((0, 3, 10, 12), (-1, 0, 4, 20)):
            operations.clear()
            assert remote.read(offset, size) == local.read(offset, size)
            assert operations == ["GetObject"]
    with remote.open() as file:
        assert (file.seek(-3, os.SEEK_END), file.read(), file.read(1)) == (7, b"789", b"")
    with pytest.raises(FileNotFoundError):
        (bucket / "missing").read()


def test_an_s3_listing_is_paged_and_keeps_the_stamps_of_pyarrow(bucket, services):
    names, pages = ["a", "b/c", "b/d é+", "e"], []
    for name in names:
        (bucket / name).write(name.encode())
    services.s3().put_object(Bucket="ct2", Key=f"{bucket.name}/b/")  # a directory marker

    def limit_page(params, **_):
        pages.append(params.setdefault("MaxKeys", 2))

    register_handler("provide-client-params.s3.ListObjectsV2", limit_page)
    infos = bucket.list_files()
    first = next(infos)
    assert len(pages) == 1
    assert [first.path, *(info.path for info in infos)] == names
    expected = bucket.filesystem.get_file_info((bucket / "a").path)
    assert first == (bucket / "a").get_info() == ("a", 1, f"1-{expected.mtime_ns // 10**9:x}")
    assert (bucket / "b").is_directory() and not (bucket / "a").is_directory()
    (bucket / "b").delete()
    assert not (bucket / "b").is_directory()
    assert [info.path for info in bucket.list_files()] == ["a", "e"]
    assert not list(parse_location("s3://missing/a").list_files())


def test_s3_requests_are_retried_after_503_until_the_timeout(bucket, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    responses = itertools.cycle([build_error_response(503, "SlowDown")] * 5 + [None])
    register_handler("before-call.s3", lambda **_: next(responses))
    (bucket / "a").write(b"abc")
    assert (bucket / "a").read() == b"abc"
    assert list(bucket.list_files()) == [(bucket / "a").get_info()]
    monkeypatch.setattr(s3_errors, "RETRY_TIMEOUT", 0)
    with pytest.raises(OSError, match="SlowDown") as raised:
        (bucket / "a").read()
    assert s3_errors.is_storage_outage(raised.value)


def test_a_denied_s3_request_is_not_retried(bucket):
    responses = [None, build_error_response(403, "AccessDenied")]
    register_handler("before-call.s3", lambda **_: responses.pop())
    with pytest.raises(PermissionError, match="AccessDenied") as raised:
        (bucket / "a").write(b"abc")
    assert not s3_errors.is_storage_outage(raised.value)


def test_containers_are_read_from_s3(bucket):
    for name, content in CONTAINERS.items():
        assert read_container(bucket, name, content) == (MEMBERS, {})


def list_causes(path):
    entries = sources.list_files(parse_location(path))
    assert all(entry.readable or entry.kind is EntryKind.SKIPPED for entry in entries)
    return {entry.name: entry.cause for entry in entries}


def test_a_symlinked_directory_is_followed_only_inside_the_source(tmp_path):
    for name in ("in/real/a.jpg", "in2/b.jpg"):
        parse_location(tmp_path / name).write(b"")
    (tmp_path / "only").mkdir()
    links = {"in/inner": "real", "in/out.jpg": "../in2", "in/real/up": "../..", "alias": "in"}
    for name, target in (links | {"in/c.jpg": "../in2/b.jpg", "only/x": "../in2"}).items():
        (tmp_path / name).symlink_to(target)
    cause = "a symlinked directory that leads out of the source"
    expected = {"c.jpg": "", "out.jpg": cause, "real/a.jpg": "", "real/up": cause}
    assert list_causes(tmp_path / "in") == list_causes(tmp_path / "alias") == expected
    with pytest.raises(UsageError, match=cause):
        list_causes(tmp_path / "only")
    assert [info.path for info in parse_location(tmp_path / "only").list_files()] == ["x/b.jpg"]


def test_a_file_that_disappears_during_the_listing_is_omitted(tmp_path):
    for name in "abc":
        (tmp_path / name).touch()
    infos = parse_location(tmp_path).list_files()
    removed, remaining = set("abc") - {next(infos).path}
    (tmp_path / removed).unlink()
    assert [info.path for info in infos] == [remaining]


def test_recycle_bins_and_snapshots_are_skipped(tmp_path):
    bins = "#recycle", "$RECYCLE.BIN", "x/$Recycle.Bin", "RECYCLER", "@Recycle", ".Trash-1000"
    for name in (*bins, "#snapshot", "x/.snapshot", ".ct2", "recycler"):
        parse_location(tmp_path / name / "a.jpg").write(b"")
    expected = {f"{name}/a.jpg": "in a recycle bin" for name in bins}
    expected |= dict.fromkeys(("#snapshot", "x/.snapshot"), "a file system snapshot")
    assert list_causes(tmp_path) == expected | {".ct2/a.jpg": "a system file", "recycler/a.jpg": ""}


def test_results_on_s3_belong_to_their_source(bucket, run_cli, tiny_model):
    for seed, name in enumerate("ab"):  # equal sizes in one second give equal stamps
        (bucket / name / "0.bmp").write(encode_image(create_photo(seed).convert("L"), "BMP"))
    command = "colorize", "--model", tiny_model, "-o"
    assert "1 new" in run_cli(*command, bucket / "out", bucket / "a")
    assert "another source" in run_cli(*command, bucket / "out", bucket / "b", status=1)
    assert "1 replaced" in run_cli(*command, bucket / "out/0.bmp", bucket / "a/0.bmp", "--size", 32)
    for info in (bucket / "out").list_files():
        (bucket / "moved" / info.path).write((bucket / "out" / info.path).read())
    assert "0 unchanged, 1 kept" in run_cli(*command, bucket / "moved", bucket / "a")


@pytest.mark.parametrize(("other_source", "status"), [("a", "unchanged"), ("b", "failed")])
def test_a_run_that_is_overtaken_on_s3_replaces_and_disowns_nothing(
    bucket, tiny_model, tmp_path, other_source, status
):
    write_scenes(tmp_path / "a", [0], "L")
    write_scenes(tmp_path / "b", [1], "L")
    (tmp_path / "b/scene.1.jpg").rename(tmp_path / "b/scene.0.jpg")
    predictor = Colorizer.load(tiny_model).predictor

    def run_source(name, interrupt=None):
        source = parse_location(tmp_path / name)
        entries = list_files(source)
        job = Job(bucket, Selection.create([source], entries), predictor.info, BatchOptions())

        def write_chunk(outputs):
            if interrupt:
                interrupt()
            return write_outputs(job, outputs, predictor)

        return [outcome.status for outcome in run_batch(job, entries, write_chunk)]

    assert run_source("a", lambda: run_source(other_source)) == [status]
    assert run_source(other_source) == ["unchanged"]
