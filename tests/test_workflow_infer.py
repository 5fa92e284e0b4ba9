"""The infer stage, and its actors."""

import os
import tarfile

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import (
    TINY_PREDICTOR_INFO,
    create_job,
    create_photo,
    create_scene,
    create_tar,
    encode_image,
    read_files,
    read_latest_record,
    to_arguments,
    write_scenes,
)

from ct2 import Colorizer
from ct2.batch.planning import plan_outputs
from ct2.cluster.predictors import RemotePredictor, SharedModel
from ct2.data.sources import list_files
from ct2.data.tables import read_table
from ct2.inference.pipeline import Prediction
from ct2.models.references import resolve_model
from ct2.stages.infer.workers import run_actors
from ct2.storage import parse_location


def plan_job(directory, source, predictor_info):
    job = create_job(directory, info=predictor_info)
    return job, plan_outputs(job, list_files(parse_location(source)))[0]


def test_infer_writes_shards_and_accounts_for_a_bad_file(workflow, run_cli, tmp_path):
    members = {f"{n}.jpg": encode_image(create_scene(n)) for n in range(5)} | {"bad.jpg": b"junk"}
    (tmp_path / "in.tar").write_bytes(create_tar(members))
    flags = {
        "--workdir": tmp_path / "w", "--tracking.uri": workflow.client.tracking_uri,
        "--infer.source": tmp_path / "in.tar", "--infer.dest": tmp_path / "out",
        "--infer.model": "models:/ct2@champion", "--infer.output": "shards",
        "--infer.photos_per_shard": 4, "--infer.recolor": "true", "--infer.workers": 1,
    }  # fmt: skip
    command = "infer", *to_arguments(flags)
    assert "5 new, 0 replaced, 0 unchanged, 0 kept, 1 failed" in run_cli(*command, status=1)
    output = run_cli(*command, "--infer.max_failure_rate", 0.16, status=1)
    assert "0 new, 0 replaced, 5 unchanged, 0 kept, 1 failed" in output
    assert "1 of 6 photos failed, which exceeds infer.max_failure_rate (0.16)" in output
    assert "is within infer.max_failure_rate" in run_cli(*command, "--infer.max_failure_rate", 0.17)
    assert read_latest_record(tmp_path / "w", "infer")["outputs"]["failed"] == 1
    rows = pq.read_table(next(tmp_path.glob("w/infer/*/manifest.parquet"))).to_pylist()
    assert read_table(parse_location(next(tmp_path.glob("out/.ct2/*.parquet")))).to_pylist() == rows
    assert {row["model"] for row in rows} == {"models:/ct2/1"}
    assert (rows[-1]["name"], rows[-1]["status"]) == ("bad.jpg", "failed")
    with tarfile.open(tmp_path / "out/colorized-000000.tar") as tar:
        assert Image.open(tar.extractfile(tar.getmembers()[0])).size == (64, 64)


def test_infer_with_a_caption_gives_the_library_result(
    ray_cluster, caption_model, run_cli, tmp_path
):
    photo, caption = create_photo().convert("L"), "A red hat!"
    (tmp_path / "in").mkdir()
    photo.save(tmp_path / "in/a.png")
    flags = {
        "--workdir": tmp_path / "w", "--infer.source": tmp_path / "in", "--infer.workers": 1,
        "--infer.dest": tmp_path / "out", "--infer.model": caption_model, "--infer.caption": caption,
    }  # fmt: skip
    run_cli("infer", *to_arguments(flags))
    colorizer, actual = Colorizer.load(caption_model), Image.open(tmp_path / "out/a.png")
    assert np.array_equal(actual, colorizer(photo, caption=caption))
    assert not np.array_equal(actual, colorizer(photo))


def test_a_remote_predictor_gives_the_bytes_of_colorize(ray_cluster, tiny_model, run_cli, tmp_path):
    source = write_scenes(tmp_path / "in", range(3), "L")
    run_cli("colorize", source, "-o", tmp_path / "expected", "--model", tiny_model)
    model = SharedModel.upload(resolve_model(tiny_model), gpu=False)
    predictor = RemotePredictor(model, 1, photo_count=3, gpus_per_actor=0)
    list(run_actors(*plan_job(tmp_path, source, model.info), lambda: predictor, 1))
    assert read_files(tmp_path / "out") == read_files(tmp_path / "expected")


def test_a_photo_that_crashes_its_actor_fails_alone(ray_cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("ct2.stages.infer.workers._WINDOW_CHUNKS", 3)

    class CrashingPredictor:  # local, so that Ray serializes it by value
        info = TINY_PREDICTOR_INFO

        def predict(self, inputs):
            if any(item.lightness.max() < 1 for item in inputs):
                os._exit(1)
            return [Prediction(np.zeros((4, 4, 2), np.float32)) for _ in inputs]

    source = write_scenes(tmp_path / "in", range(12))  # gives chunks of three photos
    Image.new("L", (64, 64)).save(source / "scene.4.jpg")
    results = run_actors(*plan_job(tmp_path, source, TINY_PREDICTOR_INFO), CrashingPredictor, 1)
    outcomes = [outcome for result in results for outcome in result.outcomes]
    assert sorted(outcome.name for outcome in outcomes) == sorted(read_files(source))
    failures = {outcome.name: outcome.cause for outcome in outcomes if outcome.status == "failed"}
    assert list(failures) == ["scene.4.jpg"]
    assert "crashed" in failures["scene.4.jpg"]
    assert read_files(tmp_path / "out").keys() == read_files(source).keys() - {"scene.4.jpg"}


@pytest.fixture
def infer(ray_cluster, tiny_model, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = "--workdir", tmp_path / "w", "--infer.workers", 1, "--infer.model", tiny_model

    def run_command(source, *extra_flags, status=0):
        paths = "--infer.source", tmp_path / source, "--infer.dest", tmp_path / "out"
        return run_cli("infer", *flags, *paths, *extra_flags, status=status)

    return run_command


def test_shards_of_another_source_are_neither_replaced_nor_mixed(infer, tmp_path):
    shards = "--infer.output", "shards", "--infer.photos_per_shard", 2
    first = write_scenes(tmp_path / "a", range(4), "L")
    create_photo().save(first / "color.jpg")
    (first / "scene.0.jpg").chmod(0o600)
    write_scenes(tmp_path / "b", range(10, 18), "L")
    assert "4 new, 0 replaced, 0 unchanged, 1 kept" in infer("a", *shards)
    assert (tmp_path / "out/colorized-000000.tar").stat().st_mode & 0o077 == 0
    before = read_files(tmp_path / "out")
    assert (first / "color.jpg").read_bytes() in before["colorized-000000.tar"]
    assert "8 failed" in infer("b", *shards, status=1)
    assert read_files(tmp_path / "out") == before

    first.rename(tmp_path / "moved")
    assert "4 unchanged, 1 kept" in infer("moved", *shards)
    (tmp_path / "moved/scene.1.jpg").unlink()
    assert "2 replaced, 1 unchanged" in infer("moved", *shards)
    assert list(read_files(tmp_path / "out")) == ["colorized-000000.tar", "colorized-000001.tar"]


def test_infer_and_colorize_share_receipts_and_corrections(infer, run_cli, tiny_model, tmp_path):
    (write_scenes(tmp_path / "a", range(2), "L") / "scene.1.jpg").chmod(0o600)
    run_cli("colorize", "a", "-o", "out", "--model", tiny_model)
    plain = read_files(tmp_path / "out")
    run_cli("colorize", "a/scene.0.jpg", "-o", "out/", "--model", tiny_model, "--saturation", 3)
    assert "0 replaced, 1 unchanged, 1 kept" in infer("a")
    assert read_files(tmp_path / "out") != plain
    assert "1 replaced, 1 unchanged" in infer("a", "--infer.overwrite")
    assert read_files(tmp_path / "out") == plain
    [sheet] = tmp_path.glob("w/infer/*/before-and-after.jpg")
    assert Image.open(sheet).width < 3 * 224  # one pair, without the private photo
