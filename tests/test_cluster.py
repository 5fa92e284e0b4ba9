"""Fault injection, on a head with two worker nodes, S3 and an MLflow server. The tests run in order."""

import json
import shutil
import subprocess

import mlflow
import psutil
import pytest
from cluster_support import Cluster, Rehearsal
from support import ROOT, TINY_RECIPE, wait_until

pytestmark = pytest.mark.slow
STEPS = 400


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Rehearsal(tmp_path_factory.mktemp("cluster")) as services:
        recipe = TINY_RECIPE.replace("steps: 40", f"steps: {STEPS}, precision: fp32")
        cluster = Cluster(services.up(), recipe)
        cluster.client = mlflow.MlflowClient(*[services.env["MLFLOW_TRACKING_URI"]] * 2)
        cluster.upload_scenes(range(150))
        yield cluster


def test_killed_sharding_resumes_to_the_bytes_of_an_uninterrupted_run(cluster):
    submitter = cluster.start_command("shard")
    wait_until(lambda: [key for key in cluster.list_keys("work/shard") if "staging" in key])
    cluster.kill_driver("shard")
    cluster.wait_for_exit(submitter, status=1)
    cluster.run_command("shard")
    cluster.run_command("shard", "--workdir", "s3://ct2/baseline")
    keys = [
        key for key in cluster.list_keys("baseline/shard") if key.endswith((".tar", ".parquet"))
    ]
    assert len(keys) > 10
    assert all(
        cluster.read_object(key) == cluster.read_object(key.replace("baseline", "work"))
        for key in keys
    )


def test_training_survives_worker_mlflow_driver_and_node_failures(cluster):
    submitter = cluster.start_command("run", "--train.workers", 2)
    cluster.wait_for_step(10)
    workers = [cluster.find_processes(node, "RayTrainWorker") for node in ("node1", "node2")]
    assert list(map(len, workers)) == [1, 1]
    assert "is in use by the job" in cluster.run_command("run", "--train.seed", 1, status=1)
    submitter.kill()  # the submitted job continues
    submitter = cluster.start_command("run", "--train.workers", 2)
    workers[1][0].kill()
    cluster.services.kill("mlflow")
    cluster.wait_for_step(150)
    cluster.services.start("mlflow")
    cluster.kill_driver("train")
    output = cluster.wait_for_exit(submitter, status=1)
    assert "attaching to the job" in output and "a worker failed" in output

    submitter = cluster.start_command("train", "--train.workers", 2)
    wait_until(lambda: cluster.find_processes("node2", "RayTrainWorker"))
    cluster.wait_for_step(300)
    cluster.services.kill("node2")
    output = cluster.wait_for_exit(submitter)
    assert "resuming from step" in output and "a worker failed" in output
    cluster.services.start("node2")

    record = cluster.read_latest_record("train")
    history = cluster.client.get_metric_history(record["run_id"], "loss")
    assert sorted(point.step for point in history) == list(range(10, STEPS + 1, 10))
    experiment = cluster.client.get_experiment_by_name("ct2").experiment_id
    assert len(cluster.client.search_runs([experiment], "run_name = 'train'")) == 1

    # A repeated or skipped photo would change a batch, and so its loss.
    for stage in ("stats", "train"):
        cluster.run_command(stage, "--workdir", "s3://ct2/baseline")
    baseline = json.loads(cluster.read_object("baseline/train/latest.json"))
    expected = {
        p.step: p.value for p in cluster.client.get_metric_history(baseline["run_id"], "loss")
    }
    assert {p.step: p.value for p in history} == pytest.approx(expected, abs=0.005)


def test_the_dagster_daemon_retrains_on_added_photos(cluster):
    assert "it is the champion" in cluster.run_command("run")
    cluster.upload_scenes(range(200, 210))
    home = cluster.directory / "dagster"
    home.mkdir()
    shutil.copy(ROOT / "jobs/dagster.yaml", home)
    flags = "--train.steps 20 --evaluate.photos 4 --promote.tolerance 9 --retrain.min_new_photos 1"
    settings = {
        "DAGSTER_HOME": str(home),
        "CT2_CRON": "* * * * *",
        "CT2_ARGS": f"tiny.yaml {flags}",
    }
    with (home / "log").open("w") as log:
        daemon = subprocess.Popen(
            ["dagster-daemon", "run", "-m", "ct2.schedule"],
            cwd=cluster.directory, env=cluster.env | settings, stdout=log, stderr=log,
        )  # fmt: skip
    try:
        wait_until(lambda: "RUN_SUCCESS" in (home / "log").read_text(), 900)
    finally:
        for process in (*psutil.Process(daemon.pid).children(recursive=True), daemon):
            process.kill()
    versions = cluster.client.search_model_versions(order_by=["version_number"])
    assert [version.tags["gate"] for version in versions] == ["passed", "passed"]
    assert int(cluster.client.get_model_version_by_alias("ct2", "champion").version) == 2
    assert int(versions[1].tags["data.train.photos"]) > int(versions[0].tags["data.train.photos"])
    assert "the last re-training is still running" in (home / "log").read_text()


def test_a_workdir_that_a_node_does_not_mount_is_refused(cluster):
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("needs a mount namespace")
    private, services = cluster.directory / "private", cluster.services
    private.mkdir()
    command = services.command("node3")
    mount_script = f'mount -t tmpfs none {private} && exec "$@"'
    services.command = lambda name: ["unshare", "--mount", "sh", "-c", mount_script, "-", *command]
    services.start("node3")
    assert "is not shared with the node" in cluster.run_command(
        "shard", "--workdir", private, status=2
    )
