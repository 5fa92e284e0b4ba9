"""Stored formats: version 1 as commit a79a09e wrote it (fixtures/README.md), version 2 as literals."""

import contextlib
import gzip
import hashlib
import json
import shutil
import sqlite3
import tarfile

import mlflow
import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import torch
from PIL import Image
from support import (
    ROOT,
    create_job,
    create_photo,
    create_scene,
    read_latest_record,
    read_stage_manifest,
)

from ct2 import Colorizer, CT2Error, storage
from ct2.batch.options import BatchOptions
from ct2.batch.receipts import NARROW_RUN, Receipt, append_receipts, iter_receipts
from ct2.execution.fingerprints import compute_fingerprint
from ct2.models.spec import ModelSpec
from ct2.models.weights import initialize_network, save_model
from ct2.storage import get_cache_directory, parse_location
from ct2.training import checkpoints

ORIGINAL_ROOT = "/tmp/ct2-v1"


@pytest.fixture
def root(tmp_path, monkeypatch):
    """The fixture, as if it had been written in `tmp_path`, which is the current directory."""
    with tarfile.open(ROOT / "tests/fixtures/v1.tar.xz") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    uri_columns = {
        "experiments": ["artifact_location"],
        "runs": ["artifact_uri"],
        "model_versions": ["source", "storage_location"],
    }
    with contextlib.closing(sqlite3.connect("work/mlflow.db", autocommit=True)) as database:
        for table, columns in uri_columns.items():
            for column in columns:
                statement = f"UPDATE {table} SET {column} = replace({column}, ?, ?)"
                database.execute(statement, (ORIGINAL_ROOT, str(tmp_path)))
    return tmp_path


@pytest.fixture
def model_directory(root):
    return read_latest_record(root / "work", "train")["directory"] / "model"


def assert_expected_colors(image, tolerance=1):
    difference = np.asarray(image, int) - np.asarray(Image.open("expected.png"))
    assert np.abs(difference).max() <= tolerance


def get_output_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.glob("[!.]*")}


def read_receipt_files(directory):
    return [json.loads(gzip.decompress(path.read_bytes())) for path in directory.glob("*.json.gz")]


def test_a_model_directory_gives_the_expected_colors(model_directory):
    assert_expected_colors(
        Colorizer.load(model_directory, precision="fp32")(create_scene(77).convert("L"))
    )


def test_a_registered_version_loads_and_is_listed(root, run_cli, monkeypatch):
    uri = f"sqlite:///{root}/work/mlflow.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    mlflow.set_tracking_uri(uri)
    mlflow.set_registry_uri(uri)
    gray = create_scene(77).convert("L")
    assert_expected_colors(Colorizer.load("models:/ct2@champion", precision="fp32")(gray))
    # The version holds its own copy of the pyfunc class, which may use bf16.
    assert_expected_colors(mlflow.pyfunc.load_model("models:/ct2/1").predict(gray), tolerance=8)
    assert "1 champion" in run_cli("versions", "quickstart.yaml")


@pytest.fixture
def original_stamps(root, monkeypatch):
    """Extraction changes a file's ctime, which is part of its stamp."""
    stamps = json.loads((root / "stamps.json").read_text())
    stamps = {name.rpartition("/")[2]: stamp for name, stamp in stamps.items()}
    monkeypatch.setattr(
        storage.local,
        "_build_local_info",
        lambda path, stat: storage.FileInfo(path, stat.st_size, stamps.get(path, "")),
    )


def test_stage_records_are_honored(original_stamps, run_cli):
    assert run_cli("status", "quickstart.yaml").count("done") >= 5
    assert "in 0 files" in run_cli("clean", "quickstart.yaml")
    for stage in ("shard", "stats", "train", "evaluate", "promote"):
        assert f"{stage}: already done" in run_cli(stage, "quickstart.yaml")


def test_the_upgrade_step_replaces_version_1_shards(root, original_stamps, run_cli, ray_cluster):
    old_shards, latest = set(root.glob("work/shard/*/*.tar")), root / "work/shard/latest.json"
    assert f"To rebuild them, delete {latest}" in run_cli("shard", "quickstart.yaml")
    latest.unlink()
    run_cli("clean", "quickstart.yaml")
    assert all(path.exists() for path in old_shards)
    run_cli("shard", "quickstart.yaml")
    run_cli("clean", "quickstart.yaml")
    assert old_shards and not any(path.exists() for path in old_shards)
    directory = read_latest_record(root / "work", "shard")["directory"]
    hashes = pq.read_table(directory / "trained-photos.parquet")["perceptual_hash"].to_pylist()
    assert list(map(len, hashes)) == [64] * 4


def test_a_checkpoint_resumes_from_the_shards_to_the_same_weights(root, run_cli, ray_cluster):
    record = read_latest_record(root / "work", "train")
    expected = safetensors.numpy.load_file(record["directory"] / "model/model.safetensors")
    shutil.rmtree(root / "work/train")
    assert "resuming from step 18" in run_cli("train", "quickstart.yaml")
    assert read_latest_record(root / "work", "train")["run_id"] == record["run_id"]
    actual = safetensors.numpy.load_file(record["directory"] / "model/model.safetensors")
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_allclose(actual[name], tensor, atol=1e-4, err_msg=name)


def test_histograms_are_reused_and_equal_a_recount_of_the_shards(root, run_cli, ray_cluster):
    expected = dict(
        np.load(read_latest_record(root / "work", "stats")["directory"] / "histograms.npz")
    )
    client = mlflow.MlflowClient(f"sqlite:///{root}/work/mlflow.db")
    for coverage, photo_count in ((0.99, 0), (0.98, 7)):
        run_cli("stats", "quickstart.yaml", "--stats.coverage", coverage)
        record = read_latest_record(root / "work", "stats")
        assert client.get_run(record["run_id"]).data.metrics["photos_counted"] == photo_count
        np.testing.assert_equal(dict(np.load(record["directory"] / "histograms.npz")), expected)
        shutil.rmtree(root / "work/stats/counts-v1")


def test_a_manifest_with_captions_feeds_training(root, run_cli, ray_cluster):
    rows = read_stage_manifest(root / "captioned")
    assert "a blue sky over a green field number 0" in rows.set_index("name")["captions"]["0.jpg"]
    flags = "--workdir captioned --model.preset lcoder-light --model.text_depth 1 --train.steps 1"
    for stage in ("stats", "train"):
        run_cli(stage, "quickstart.yaml", *flags.split())
    colorizer = Colorizer.load(
        read_latest_record(root / "captioned", "train")["directory"] / "model"
    )
    assert colorizer(create_scene(0), caption="a blue sky").size == (64, 64)


def link_cached_receipts(root, path):
    """Moves the fixture's cached receipts to the key that version 1 derives from `-o path`."""
    receipts = root / "cache/ct2/receipts"
    key = hashlib.sha256(bytes(root.resolve() / path)).hexdigest()[:32]
    next(receipts.iterdir()).rename(receipts / key)


def test_receipts_of_colorize_are_honored_and_then_travel_with_the_destination(
    root, run_cli, model_directory
):
    link_cached_receipts(root, "colorized")
    command = "colorize", "photos", "--model", model_directory, "--format", "png", "-o"
    before = get_output_times(root / "colorized")
    assert "0 new, 0 replaced, 3 unchanged" in run_cli(*command, "colorized", "--saturation", 1.2)
    assert get_output_times(root / "colorized") == before
    shutil.rmtree(root / "cache")
    (root / "colorized").rename(root / "moved")
    assert "3 unchanged" in run_cli(*command, "moved", "--saturation", 1.2)
    assert "3 replaced" in run_cli(*command, "moved", "--recolor")


def test_version_1_outputs_are_replaced_only_from_their_source(root, run_cli, model_directory):
    link_cached_receipts(root, "colorized")
    flags = "--model", model_directory, "--format", "png", "--recolor", "-o", "colorized"
    (root / "other").mkdir()
    for path in (root / "photos").glob("*.jpg"):
        create_scene(99).save(root / "other" / path.name)
    assert "3 failed" in run_cli("colorize", "other", *flags, status=1)
    assert "3 replaced" in run_cli("colorize", "photos", *flags)


@pytest.mark.parametrize("cache_key", ["out", "out/0.jpg"])
def test_a_version_1_correction_is_kept_and_can_be_corrected_again(
    tmp_path, monkeypatch, run_cli, caption_model, cache_key
):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("ab"):
        (tmp_path / name).mkdir()
        create_photo(seed).convert("L").save(f"{name}/0.jpg")
    command = "colorize", "--model", caption_model, "-o", "out/"
    run_cli(*command, "a/0.jpg", "--caption", "red")
    [document] = read_receipt_files(tmp_path / "out/.ct2")
    shutil.rmtree("out/.ct2")
    content = {"format_version": 1, "receipts": [list(document["receipts"][0].values())[:7]]}
    key = hashlib.sha256(bytes(tmp_path.resolve() / cache_key)).hexdigest()[:32]
    store = parse_location(get_cache_directory() / "receipts" / key)
    (store / "a.json.gz").write(gzip.compress(json.dumps(content).encode()))

    assert "another source" in run_cli(*command, "b", status=1)
    assert "0 replaced, 0 unchanged, 1 kept" in run_cli(*command, "a")
    assert "1 replaced" in run_cli(*command, "a/0.jpg", "--caption", "blue")
    assert "0 replaced, 0 unchanged, 1 kept" in run_cli(*command, "a")


def test_version_1_outputs_are_not_inputs(root, run_cli, model_directory):
    link_cached_receipts(root, "colorized")
    output = run_cli("colorize", "colorized", "-o", "new", "--model", model_directory, status=2)
    assert "only outputs of ct2" in output


@pytest.mark.parametrize(
    ("dest", "flags"),
    [("tree", "--infer.compare"), ("tars", "--infer.output shards --infer.photos_per_shard 2")],
)
def test_receipts_of_infer_are_honored(root, run_cli, ray_cluster, model_directory, dest, flags):
    before = get_output_times(root / dest)
    flags = f"--workdir work --infer.source photos --infer.dest {dest} --infer.workers 1 {flags}"
    output = run_cli("infer", "--infer.model", model_directory, *flags.split())
    assert "0 new, 0 replaced, 3 unchanged" in output
    assert get_output_times(root / dest) == before
    assert [file["format_version"] for file in read_receipt_files(root / dest / ".ct2")] == [2]


@pytest.mark.parametrize("name", ["paper", "paper-wide", "lcoder", "lcoder-light"])
def test_a_saved_model_has_the_version_1_tensor_names(tmp_path, name):
    description = json.loads((ROOT / f"tests/fixtures/reference/{name}.json").read_text())
    spec = ModelSpec.model_validate(description["spec"])
    save_model(initialize_network(spec, pretrained=False, seed=0), spec, parse_location(tmp_path))
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    assert {key: list(tensor.shape) for key, tensor in tensors.items()} == description["shapes"]


def test_the_version_2_job_key_is_stable(tmp_path):
    job = create_job(tmp_path, BatchOptions(saturation=1.5, compare=True, format="png"))
    assert job.compute_key() == "99ef7114b33928c4"


def test_the_version_2_fingerprint_is_stable():
    settings = {"train.steps": 40, "train.lr": 0.01, "train.seed": 0}
    assert compute_fingerprint(2, 1, settings, {"shard": "abc"}, [None]) == "f59bbf840c223e5b"


def test_the_version_2_receipt_format_is_stable(tmp_path):
    document = """{"format_version": 2, "receipts": [{
        "output": "a.tar", "job_key": "1", "source_stamp": "2", "source_hash": "3",
        "output_hash": "4", "output_stamp": "5", "uncolorized": [["b.jpg", "failed", "truncated"]],
        "content_hash": "6", "source_id": "7", "source_name": "8", "selection_id": "9",
        "selection_breadth": 10, "correction": "narrow_run"
    }]}"""
    receipt = Receipt(
        "a.tar", *"12345", [["b.jpg", "failed", "truncated"]], *"6789", 10, NARROW_RUN
    )
    parse_location(tmp_path / ".ct2/a.json.gz").write(gzip.compress(document.encode()))
    assert list(iter_receipts(parse_location(tmp_path), list, False)) == [receipt]
    append_receipts(parse_location(tmp_path / "written"), [receipt])
    assert read_receipt_files(tmp_path / "written/.ct2") == [json.loads(document)]


@pytest.mark.parametrize(
    ("pattern", "version"),
    [("workdir.json", 3), ("shard/latest.json", 2), ("stats/*/record.json", 2)],
)
def test_a_newer_workdir_or_record_is_refused(root, run_cli, pattern, version):
    [path] = root.glob(f"work/{pattern}")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": version}))
    assert "newer ct2" in run_cli("stats", "quickstart.yaml", status=1)


def test_a_newer_manifest_is_refused(root, run_cli):
    [path] = root.glob("work/shard/*/manifest.parquet")
    pq.write_table(pq.read_table(path).replace_schema_metadata({"ct2.format_version": "2"}), path)
    assert "newer ct2" in run_cli("stats", "quickstart.yaml", "--stats.coverage", 0.9, status=1)


def test_a_newer_receipt_file_is_refused(root, run_cli, model_directory):
    command = "colorize", "photos", "-o", "new", "--model", model_directory
    run_cli(*command)
    [path] = root.glob("new/.ct2/*.json.gz")
    path.write_bytes(gzip.compress(b'{"format_version": 3}'))
    assert "newer ct2" in run_cli(*command, status=1)


def test_a_newer_checkpoint_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT_VERSION", 2)
        checkpoints.save_checkpoint(parse_location(tmp_path), {"step": torch.tensor(1)})
    with pytest.raises(CT2Error, match="newer ct2"):
        checkpoints.load_latest_checkpoint(parse_location(tmp_path))
