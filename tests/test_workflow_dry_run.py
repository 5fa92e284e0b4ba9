"""`ct2 status` and `ct2 run --dry-run`, compared with what `ct2 run` then does."""

import json
import shutil
import subprocess
import sys

import pytest
from support import get_modification_times, read_latest_record, write_scenes

from ct2.cli import main
from ct2.cluster.lock import hold_machine_lock
from ct2.config.load import load_recipe
from ct2.execution.connections import Connections
from ct2.execution.context import StageContext
from ct2.stages import STAGES
from ct2.storage import parse_location
from ct2.workflow.activity import record_activity


@pytest.fixture
def read_status(capfd):
    def run_status(*arguments):
        capfd.readouterr()
        assert main(["status", "--json", *map(str, arguments)]) == 0
        status = json.loads(capfd.readouterr().out)
        stages = {stage["stage"]: stage for stage in status["stages"]}
        return status | stages | {"states": " ".join(s["state"] for s in stages.values())}

    return run_status


def create_context(recipe, workdir, stage, is_retraining=False):
    resolved = load_recipe(str(recipe), {"workdir": str(workdir)})
    return StageContext(resolved, Connections(resolved.recipe), STAGES[stage], is_retraining)


def test_status_writes_nothing_and_needs_no_lock(workflow, read_status, run_cli):
    with hold_machine_lock(parse_location(workflow.workdir), "another command"):
        before = get_modification_times(workflow.root)
        status = read_status(workflow.recipe)
        output = run_cli("run", workflow.recipe, "--dry-run", "--stats.coverage", 0.9)
        assert get_modification_times(workflow.root) == before
    assert status["states"] == "done done done done done done"
    assert (status["champion"]["uri"], status["challenger"]) == ("models:/ct2/1", None)
    assert "stats     stale: stats.coverage is 0.9, and was 0.9999" in output
    assert "infer     stale: stats runs first" in output


def test_status_imports_neither_ray_nor_torch(workflow):
    code = "import sys; from ct2.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", code, "status", workflow.recipe, "--train.seed", "9"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "train.seed is 9" in output
    assert not {"ray", "torch"} & set(output.splitlines()[-1].split())


def test_a_dry_run_creates_no_workdir_and_reports_an_error(tmp_path, run_cli):
    flags = "--workdir", tmp_path / "work", "--dry-run"
    assert run_cli("run", "quickstart", *flags).count("new") >= 5
    output = run_cli("run", "quickstart", *flags, "--data.train", tmp_path / "absent", status=1)
    assert "shard     error" in output
    assert not list(tmp_path.iterdir())


def test_a_stale_stage_runs_and_a_done_one_does_not(workflow_copy, read_status, run_cli):
    arguments = *workflow_copy.arguments, "--stats.coverage", 0.9
    assert read_status(*arguments)["states"] == "done stale stale stale stale stale"
    assert "already done" not in run_cli("stats", *arguments)
    assert read_status(*arguments)["stats"]["state"] == "done"
    # The first records are no longer the latest, but the recipe still selects them.
    assert read_status(*workflow_copy.arguments)["states"].startswith("done done done done done")
    assert "already done" in run_cli("stats", *workflow_copy.arguments)


def test_new_photos_and_damaged_shards_make_sharding_stale(
    workflow, workflow_copy, read_status, tmp_path
):
    next(workflow_copy.workdir.glob("shard/*/train-00000.tar")).unlink()
    assert read_status(*workflow_copy.arguments)["shard"]["reason"] == "1 shard(s) are damaged"
    added = write_scenes(workflow.root / "train/added", [200])
    try:
        assert "the photos" in read_status(workflow.recipe)["shard"]["reason"]
    finally:
        shutil.rmtree(added)


def test_an_unfinished_training_shows_its_step(workflow, workflow_copy, read_status):
    workdir = workflow_copy.workdir
    shutil.rmtree(read_latest_record(workdir, "train")["directory"])
    next(workdir.glob("checkpoints/*/step-00000040.safetensors")).unlink()
    train = read_status(*workflow_copy.arguments)["train"]
    assert (train["state"], train["step"], train["total_steps"]) == ("interrupted", 30, 40)
    with record_activity(create_context(workflow.recipe, workdir, "train")):
        train = read_status(*workflow_copy.arguments)["train"]
    assert (train["state"], train["step"]) == ("running", 30)


def test_a_failed_or_killed_stage_is_interrupted(workflow, workflow_copy, read_status):
    file = workflow_copy.workdir / "activity.json"
    context = create_context(workflow.recipe, workflow_copy.workdir, "train", is_retraining=True)
    with pytest.raises(KeyboardInterrupt), record_activity(context):
        running = json.loads(file.read_text())
        raise KeyboardInterrupt
    assert read_status(*workflow_copy.arguments)["train"]["reason"] == "`ct2 retrain` resumes it"
    for changes, expected in (
        ({"process_id": 2**22 + 1}, "interrupted"),
        ({"process_id": 2**22 + 1, "host": "another"}, "running"),
        ({"host": "another", "heartbeat": running["heartbeat"] - 600}, "interrupted"),
    ):
        file.write_text(json.dumps(running | changes))
        assert read_status(*workflow_copy.arguments)["train"]["state"] == expected
