"""Registered versions, re-training and promotion. The tests run in order, and modify `workflow`."""

import json
import re
from pathlib import Path

import mlflow
import numpy as np
import pytest
from skimage.color import rgb2lab
from support import (
    create_scene,
    read_latest_record,
    read_stage_manifest,
    write_scenes,
)

from ct2 import Colorizer
from ct2.cli import main
from ct2.data.tables import read_table
from ct2.storage import parse_location
from ct2.tracking.commit import find_commit


def test_the_champion_predicts_a_blue_sky_through_the_library_and_pyfunc(workflow, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", workflow.client.tracking_uri)
    gray = create_scene(77).convert("L")
    colorized = np.asarray(Colorizer.load("models:/ct2@champion")(gray))
    lab = rgb2lab(colorized)
    assert lab[:8, :, 2].mean() < -15 and lab[-8:, :, 1].mean() < -15
    assert np.array_equal(
        mlflow.pyfunc.load_model("models:/ct2/1").predict(np.asarray(gray)), colorized
    )
    assert not list(workflow.workdir.rglob("*.pkl"))


def test_a_version_leads_to_its_training_run_and_its_logged_model(workflow):
    version, run = workflow.client.get_model_version("ct2", "1"), workflow.get_stage_run("train")
    [output] = run.outputs.model_outputs
    logged = workflow.client.get_logged_model(output.model_id)
    assert version.run_id == logged.source_run_id == run.info.run_id
    assert version.source == logged.model_uri and logged.status == "READY"
    assert "Trained on 24 photos" in version.description
    assert "psnr" in {metric.key for metric in logged.metrics}
    for params in (run.data.params, logged.params):
        assert "null" not in [value for key, value in params.items() if key.startswith("model.")]
        assert (params["model.head"], params["model.color_query"]) == ("slim", "true")
    commit = (find_commit() or "").removesuffix("-dirty")
    for tags in (version.tags, run.data.tags, logged.tags):
        assert tags.get("mlflow.source.git.commit", "") == commit


def test_retraining_reads_only_new_photos_and_waits_for_approval(workflow, run_cli):
    retrain = "retrain", workflow.recipe, "--retrain.min_new_photos", 1
    assert "no photo is new" in run_cli(*retrain)
    base_digest = read_latest_record(workflow.workdir, "train")["result"]
    write_scenes(workflow.root / "train", range(100, 104))
    write_scenes(workflow.root / "val", [60])
    (workflow.root / "train/scene.3.jpg").unlink()
    output = run_cli(*retrain, "--promote.tolerance", 9, "--promote.approval", "manual")
    assert "it is the challenger" in output
    assert re.search(r"train: configuration: .*--train\.steps=40 ", output)
    assert f"train: MLflow run: {workflow.get_stage_run('train').info.run_id} in sqlite" in output
    assert "against the champion models:/ct2/1" in output
    assert workflow.get_stage_run("shard").data.metrics["photos_read"] == 5 + 1  # 1 is unreadable
    assert workflow.get_stage_run("stats").data.metrics["photos_counted"] < 24
    assert "scene.3.jpg" not in set(read_stage_manifest(workflow.workdir)["name"])
    assert read_latest_record(workflow.workdir, "train")["outputs"]["init"] == base_digest
    assert "2 challenger" in (output := run_cli("versions", workflow.recipe))
    assert "1 champion" in output
    assert "version 2, after 1" in run_cli("approve", workflow.recipe)
    run_cli("rollback", workflow.recipe)
    assert "no photo is new" in run_cli(*retrain)
    assert "1 champion" in run_cli("versions", workflow.recipe)


def test_evaluation_saves_the_per_photo_scores_that_the_gate_pairs(workflow, tmp_path):
    run, client = workflow.get_stage_run("evaluate"), workflow.client
    path = client.download_artifacts(run.info.run_id, "photo-scores.parquet", str(tmp_path))
    rows, metrics = read_table(parse_location(path)).to_pandas(), run.data.metrics
    differences = rows["model/lpips"] - rows["champion/lpips"]
    assert metrics["lpips_difference"] == pytest.approx(differences.mean(), abs=1e-7)
    known = differences[rows["name"] != "scene.60.jpg"]
    assert metrics["lpips_retention_photos"] == len(known) == len(rows) - 1
    assert metrics["lpips_retention"] == pytest.approx(known.mean(), abs=1e-7)


def test_compare_prints_only_json_and_agrees_with_the_evaluation(workflow, capfd):
    assert main(["compare", "models:/ct2/1", "models:/ct2/2", str(workflow.recipe), "--json"]) == 0
    document = json.loads(capfd.readouterr().out)
    expected = read_latest_record(workflow.workdir, "evaluate")["outputs"]["scores"]
    for actual_key, key in (("a", "champion"), ("b", "model"), ("difference", "difference")):
        assert document["scores"][actual_key] == expected[key]
    page = Path(document["report"]).read_text()
    assert "A: models:/ct2/1" in page and "B: models:/ct2/2" in page
    assert "&lt;img src=x onerror" in page and "<img src=x" not in page


def test_an_evaluation_without_paired_scores_is_not_judged(workflow, run_cli):
    path = workflow.workdir / "evaluate/latest.json"
    record = json.loads(original := path.read_text())
    del record["outputs"]["scores"]["difference"]
    path.write_text(json.dumps(record))
    assert "run `ct2 evaluate` again" in run_cli("promote", workflow.recipe, status=1)
    run_cli("evaluate", workflow.recipe)
    assert path.read_text() == original


@pytest.mark.slow
def test_promote_registers_a_rejected_model_and_keeps_the_champion(workflow, run_cli):
    assert "the gate rejected it: nearly gray" in run_cli(
        "run", workflow.recipe, "--model.saturation", 0
    )
    rejected = workflow.client.get_model_version(
        "ct2", read_latest_record(workflow.workdir, "promote")["outputs"]["version"]
    )
    assert rejected.tags["gate"] == "rejected"
    assert rejected.tags["gate.reason"].startswith("nearly gray")
    assert int(workflow.client.get_model_version_by_alias("ct2", "champion").version) == 1
    assert "rejected: nearly gray" in run_cli("versions", workflow.recipe)
