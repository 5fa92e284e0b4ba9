"""The model and the failures of `infer`, against a real registry."""

import shutil

import pyarrow.parquet as pq
import pytest
from support import read_latest_record, read_stage_manifest, write_scenes

from ct2.batch.worker import write_outputs
from ct2.inference.torch_predictor import TorchPredictor
from ct2.models.references import resolve_model
from ct2.models.weights import load_network
from ct2.tracking.client import create_client


@pytest.fixture(autouse=True)
def local_workers(monkeypatch):
    """Colorizes in this process, because each run's actors would take seconds to start."""

    def write_outputs_locally(job, model, settings, outputs):
        return write_outputs(job, outputs, TorchPredictor(load_network(model)))

    monkeypatch.setattr("ct2.stages.infer.workers.write_outputs_on_cluster", write_outputs_locally)


@pytest.fixture
def workdir(workflow, tmp_path):
    """A copy of the workflow, with its own registry."""
    return shutil.copytree(workflow.workdir, tmp_path / "work")


@pytest.fixture
def infer(workflow, workdir, run_cli, tmp_path):
    source = write_scenes(tmp_path / "in", [0], "L")

    def run_command(*flags, status=0, has_source=True):
        paths = ["--infer.source", source, "--infer.dest", tmp_path / "out"] * has_source
        return run_cli(
            "infer", workflow.recipe, "--workdir", workdir, *paths, *flags, status=status
        )

    return run_command


def test_infer_follows_the_champion_and_never_uses_a_rejected_model(workdir, infer, tmp_path):
    client = create_client(f"sqlite:///{workdir}/mlflow.db")
    first = client.get_model_version("ct2", "1")
    version = client.create_model_version("ct2", first.source, first.run_id).version
    client.set_registered_model_alias("ct2", "champion", version)
    assert f"the model is models:/ct2/{version}," in infer()
    assert set(read_stage_manifest(workdir, "infer")["model"]) == {f"models:/ct2/{version}"}
    client.set_registered_model_alias("ct2", "champion", "1")
    assert "the model is models:/ct2/1," in infer()
    assert "models:/ct2/1, cannot use a caption" in infer("--infer.caption", "red", status=2)

    client.delete_registered_model_alias("ct2", "champion")  # as after a rejected first model
    shutil.rmtree(tmp_path / "out")
    assert "to models:/ct2/1 to use it anyway" in infer(status=1)
    assert "to use it anyway" in infer("--promote.name", "other", status=1)
    assert not (tmp_path / "out").exists()
    assert "previewing on the validation photos" in infer(has_source=False)


def test_without_a_promotion_infer_uses_the_trained_model(workdir, infer):
    shutil.rmtree(workdir / "promote")
    digest = resolve_model(read_latest_record(workdir, "train")["directory"] / "model").spec.digest
    output = infer("--promote.name", "other")
    assert "the gate has not judged" in output
    assert f"with digest {digest}" in output
    shutil.rmtree(workdir / "train")
    assert "set infer.model" in infer("--promote.name", "other", status=1)


def test_a_tolerated_failure_is_retried_and_each_source_keeps_its_manifest(infer, tmp_path):
    source = write_scenes(tmp_path / "in", range(2), "L")
    (blocker := tmp_path / "out/scene.1.jpg").mkdir(parents=True)
    assert "1 new, 0 replaced, 0 unchanged, 0 kept, 1 failed" in infer(status=1)
    assert "1 unchanged, 0 kept, 1 failed" in infer("--infer.max_failure_rate", 0.5)
    blocker.rmdir()  # which changes neither the source nor the destination's files
    assert "1 new, 0 replaced, 1 unchanged, 0 kept, 0 failed" in infer()
    assert "already done" in infer()
    [manifest] = tmp_path.glob("out/.ct2/*.parquet")

    moved = source.rename(tmp_path / "moved")
    flags = "--infer.source", moved, "--infer.dest", tmp_path / "out"
    assert "2 unchanged, 0 kept, 0 failed, 0 skipped" in infer(*flags, has_source=False)
    assert len(list(tmp_path.glob("out/.ct2/*.parquet"))) == 2
    assert pq.read_table(manifest)["status"].to_pylist() == ["unchanged", "new"]
