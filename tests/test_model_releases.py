"""A new release of a shipped model repeats no finished work, unless the user asks for it."""

import shutil

import pytest
from support import read_files, read_latest_record, write_scenes

from ct2.models.directory import ModelDirectory
from ct2.storage import parse_location


@pytest.fixture
def model(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scenes(tmp_path / "gray", range(3), "L")
    return shutil.copytree(tiny_model, tmp_path / "model")


def release_model(directory):
    """Changes the model's colors in place, and lists its former digest."""
    old = ModelDirectory.open(parse_location(directory))
    decoding = old.spec.decoding.model_copy(update={"saturation": 0.5})
    update = {"decoding": decoding, "provenance": {"replaces": [old.spec.digest]}}
    ModelDirectory.write(old.location, old.spec.model_copy(update=update), old.read_weights())


@pytest.mark.parametrize("is_moved", [False, True])
def test_only_upgrade_replaces_the_results_of_an_earlier_release(
    model, run_cli, tmp_path, is_moved
):
    command = "colorize", "gray", "-o", "out", "--model", model
    run_cli(*command)
    before = read_files(tmp_path / "out")
    release_model(model)
    if is_moved:  # the stamps change, so the hashes are compared
        shutil.move("out", "old")
        shutil.copytree("old", "out")
    write_scenes(tmp_path / "gray", [7], "L")
    output = run_cli(*command, "--overwrite")
    assert "1 new, 0 replaced, 0 unchanged, 3 kept" in output and "the upgrade option" in output
    assert before.items() < read_files(tmp_path / "out").items()
    assert "3 replaced, 1 unchanged" in run_cli(*command, "--upgrade")
    assert not before.items() & read_files(tmp_path / "out").items()
    assert "4 unchanged" in run_cli(*command)


def test_upgrading_keeps_corrections_and_creates_none(model, run_cli):
    def colorize(arguments):
        return run_cli("colorize", *arguments.split(), "--model", model)

    colorize("gray -o out")
    colorize("gray/scene.0.jpg -o out/scene.0.jpg --saturation 2")
    release_model(model)
    assert "1 replaced" in colorize("gray/scene.1.jpg -o out/scene.1.jpg --upgrade")
    assert "1 replaced, 1 unchanged, 1 kept" in colorize("gray -o out --upgrade")
    assert "2 replaced, 0 unchanged, 1 kept" in colorize("gray -o out --saturation 0.9")


def test_the_workflow_reuses_and_resumes_the_work_of_an_earlier_release(
    model, ray_cluster, run_cli, tmp_path
):
    write_scenes(tmp_path / "photos", range(8))
    write_scenes(tmp_path / "val", [50])
    (tmp_path / "tiny.yaml").write_text("workdir: work\ndata: {train: photos, val: val}\n")
    train = "train", "tiny.yaml", "--train.init", model, "--train.steps", 2
    infer = "infer", "tiny.yaml", "--infer.model", model, "--infer.source", "gray"
    for command in (("shard", "tiny.yaml"), ("stats", "tiny.yaml"), train, infer):
        run_cli(*command)
    expected = read_latest_record(tmp_path / "work", "train")["result"]
    release_model(model)
    assert "train: already done" in run_cli(*train)
    assert "infer: already done" in run_cli(*infer)
    shutil.rmtree("work/train")
    assert "an earlier release" in run_cli(*train)
    assert read_latest_record(tmp_path / "work", "train")["result"] == expected
