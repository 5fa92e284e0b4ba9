"""The stages on real Ray and MLflow: their outputs, checks and error recovery."""

import json
import shutil

import pytest
import webdataset
from support import (
    read_latest_record,
    read_stage_manifest,
)

from ct2.cluster.lock import hold_machine_lock
from ct2.stages import STAGES
from ct2.storage import parse_location


def test_every_photo_is_in_a_webdataset_shard_or_has_a_rejection_cause(workflow):
    rows = read_stage_manifest(workflow.workdir)
    causes = dict(rows.loc[rows["status"] != "kept", ["name", "cause"]].to_numpy())
    assert {name: cause.split(":")[0] for name, cause in causes.items()} == {
        "scene0-copy.jpg": "duplicate",
        "leak.jpg": "in the validation set",
        "gray.jpg": "near-gray",
        "broken.jpg": "unreadable",
        "notes.txt": "not a photo",
    }
    tars = [str(path) for path in sorted(workflow.workdir.glob("shard/*/train-*.tar"))]
    samples = {
        json.loads(sample["json"])["name"]: sample["jpg"]
        for sample in webdataset.WebDataset(tars, shardshuffle=False)
    }
    assert samples == {path.name: path.read_bytes() for path in workflow.root.glob("train/scene.*")}
    assert list(samples) != sorted(samples)


def test_the_stages_are_nested_runs_with_parameters_lineage_and_artifacts(workflow):
    runs = {stage: workflow.get_stage_run(stage) for stage in STAGES}
    assert len({run.data.tags["mlflow.parentRunId"] for run in runs.values()}) == 1
    assert all(r.info.status == "FINISHED" and r.inputs.dataset_inputs for r in runs.values())
    assert runs["train"].data.params["train.steps"] == "40"
    assert {"loss", "photos_per_second", "val_psnr"} <= runs["train"].data.metrics.keys()
    assert runs["stats"].data.metrics["pixels"] == 24 * 64 * 64
    assert runs["infer"].data.metrics["colorized"] == runs["infer"].data.metrics["new"] == 6
    scores = runs["evaluate"].data.metrics
    assert scores["psnr"] > scores["psnr_gray"] + 3
    files = {f.path for r in runs.values() for f in workflow.client.list_artifacts(r.info.run_id)}
    assert {"prior.png", "masks.png", "samples", "report.html", "before-and-after.jpg"} <= files


def test_repeating_the_command_skips_every_stage(workflow, run_cli):
    assert run_cli("run", workflow.recipe).count("already done") == 6
    assert len(workflow.client.search_model_versions()) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--train.workers", 999], "train.workers is 999, but this machine has"),
        (["--evaluate.metrics", "fid", "--evaluate.fid_weights", "/none"], "does not exist"),
        (["--evaluate.protocol", "val5k"], "val5k is 5,000 photos"),
        (["--model.preset", "lcoder-light"], "--data.captions"),
    ],
)
def test_invalid_settings_are_refused_before_training(workflow, run_cli, flags, message):
    before = set(workflow.workdir.glob("checkpoints/*"))
    assert message in run_cli("train", workflow.recipe, "--train.seed", 5, *flags, status=2)
    assert set(workflow.workdir.glob("checkpoints/*")) == before


def test_a_locked_workdir_gives_an_error_that_names_the_holder(workflow, run_cli):
    with hold_machine_lock(parse_location(workflow.workdir), "the first run"):
        assert "in use by the first run" in run_cli("run", workflow.recipe, status=1)


def test_a_truncated_shard_stops_training_and_is_rebuilt_to_the_same_bytes(workflow, run_cli):
    shard = next(workflow.workdir.glob("shard/*/train-00001.tar"))
    original = shard.read_bytes()
    shard.write_bytes(original[:5120])
    assert "is truncated" in run_cli("train", workflow.recipe, "--train.seed", 5, status=1)
    run_cli("shard", workflow.recipe)
    assert shard.read_bytes() == original


def test_sharding_after_a_write_error_gives_the_bytes_of_an_uninterrupted_run(
    workflow, run_cli, tmp_path
):
    baseline = read_latest_record(workflow.workdir, "shard")["directory"]
    resumed = tmp_path / "shard" / baseline.name
    (resumed / "train-00001.tar/subdirectory").mkdir(parents=True)  # makes that write fail
    assert "train-00001.tar" in run_cli("shard", workflow.recipe, "--workdir", tmp_path, status=1)
    shutil.rmtree(resumed / "train-00001.tar")
    run_cli("shard", workflow.recipe, "--workdir", tmp_path)
    for path in (*baseline.glob("*.tar"), baseline / "manifest.parquet"):
        assert (resumed / path.name).read_bytes() == path.read_bytes()


@pytest.mark.slow
def test_a_non_finite_loss_ends_training_with_its_own_message(workflow, run_cli):
    output = run_cli("train", workflow.recipe, "--train.lr", 1e30, "--train.clip", 0, status=1)
    assert output.splitlines()[-1].startswith("ct2: error: the loss is not finite by step")
    assert "a worker failed" not in output
