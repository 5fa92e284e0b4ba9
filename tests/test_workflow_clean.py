"""`ct2 clean` removes what nothing needs, and nothing else."""

import runpy
import shutil

from support import ROOT, get_modification_times, read_latest_record, write_scenes

from ct2.cluster.lock import hold_machine_lock
from ct2.storage import parse_location

UNKNOWN = "0123456789abcdef"  # a fingerprint that has no record


def write_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(b"data")
    return {directory / name for name in names}


def test_clean_keeps_reused_shards_unfinished_trainings_and_foreign_files(
    workflow, workflow_copy, run_cli, tmp_path
):
    workdir = workflow_copy.workdir
    photos = shutil.copytree(workflow.root / "train", tmp_path / "photos")
    arguments = *workflow_copy.arguments, "--data.train", photos
    run_cli("shard", *arguments)
    first = read_latest_record(workdir, "shard")
    (photos / "scene.3.jpg").unlink()
    write_scenes(photos, [200])
    run_cli("shard", *arguments)
    current = set(read_latest_record(workdir, "shard")["outputs"]["shards"])
    assert current & set(first["outputs"]["shards"])

    checkpoints = next(workdir.glob("checkpoints/*/step-00000040.safetensors")).parent
    expected = {
        path
        for path in workdir.glob("shard/*/*.tar")
        if str(path.relative_to(workdir)) not in current
    }
    expected |= {checkpoints / f"step-000000{step}.safetensors" for step in (20, 30)}
    expected |= write_files(
        workdir,
        f"shard/{UNKNOWN}/staging/train-{UNKNOWN}",
        f"stats/{UNKNOWN}/.{UNKNOWN}.ct2-partial",
        f"evaluate/{UNKNOWN}/report.html",
    )
    kept = write_files(
        workdir,
        f"checkpoints/{UNKNOWN}/step-00000010.safetensors",
        f"checkpoints/{checkpoints.name}/notes.txt",
        f"shard/{first['fingerprint']}/train-00000.tar.backup",
        f"infer/{UNKNOWN}/photos/corrected.jpg",
        "shard/train-00000.tar",
    )
    kept |= write_files(tmp_path, "linked/train-00000.tar", "linked.tar")
    (workdir / "shard" / ("f" * 16)).symlink_to(tmp_path / "linked")
    (first["directory"] / "train-00099.tar").symlink_to(tmp_path / "linked.tar")
    kept |= {first["directory"] / "train-00099.tar", checkpoints / "step-00000040.safetensors"}
    for directory in ("train", "promote", "infer", "mlartifacts"):
        kept |= get_modification_times(workdir / directory).keys()
    kept |= {workdir / shard for shard in current}
    kept |= {read_latest_record(workflow.workdir, "shard")["directory"] / "manifest.parquet"}
    sizes = {path: path.lstat().st_size for path in get_modification_times(tmp_path)}

    before = get_modification_times(tmp_path)
    listed = run_cli("clean", *arguments, "--dry-run")
    assert get_modification_times(tmp_path) == before
    output = run_cli("clean", *arguments)
    removed = {path for path in sizes if not path.exists()}
    assert expected <= removed and not removed & kept
    assert set(listed.splitlines()) & set(map(str, sizes)) == set(map(str, removed))
    assert f"freed {sum(sizes[path] for path in removed) / 1e6:.1f} MB" in output
    assert not (workdir / "shard" / UNKNOWN).exists()
    assert "already done" in run_cli("shard", *arguments)
    assert "in 0 files" in run_cli("clean", *arguments)
    # The first recipe's shards are rebuilt, and its training is not repeated.
    assert "rebuilding" in run_cli("shard", *workflow_copy.arguments)
    assert "already done" in run_cli("train", *workflow_copy.arguments)


def test_clean_keeps_what_the_recipe_selects_after_a_run_with_other_flags(workflow_copy, run_cli):
    run_cli("stats", *workflow_copy.arguments, "--stats.coverage", 0.9)
    run_cli("shard", *workflow_copy.arguments, "--shard.max_side", 32)
    run_cli("clean", *workflow_copy.arguments)
    assert run_cli("status", *workflow_copy.arguments).count("done") >= 5


def test_a_later_training_releases_the_last_checkpoint(workflow_copy, run_cli):
    workdir = workflow_copy.workdir
    checkpoints = next(workdir.glob("checkpoints/*/step-00000040.safetensors")).parent
    (workdir / "train/latest.json").unlink()
    run_cli("clean", *workflow_copy.arguments, "--train.seed", 9)
    assert not get_modification_times(checkpoints)


def test_clean_refuses_a_locked_or_foreign_directory(workflow, run_cli, tmp_path):
    with hold_machine_lock(parse_location(workflow.workdir), "the first run"):
        assert "in use by the first run" in run_cli("clean", workflow.recipe, status=1)
    assert "not a workdir" in run_cli("clean", workflow.recipe, "--workdir", tmp_path, status=2)
    assert not list(tmp_path.iterdir())


def test_clean_removes_the_same_files_on_s3(
    workflow, workflow_copy, run_cli, tmp_path, monkeypatch
):
    workdir = workflow_copy.workdir
    for directory in ("mlartifacts", "infer"):
        shutil.rmtree(workdir / directory)
    write_files(workdir, f"shard/{UNKNOWN}/train-00000.tar", f"shard/{UNKNOWN}/train-00000.tar.1")
    uri = f"sqlite:///{workdir}/mlflow.db"
    with runpy.run_path(ROOT / "infra/rehearsal.py")["Rehearsal"](tmp_path / "s3") as services:
        for name, value in services.up("s3").env.items():
            if name.startswith("AWS_"):
                monkeypatch.setenv(name, value)
        local, remote = parse_location(workdir), parse_location("s3://ct2/work")
        for info in local.list_files():
            (remote / info.path).write((local / info.path).read())
        for location in (local, remote):
            flags = "--workdir", location, "--tracking.uri", uri
            assert "old shards" in run_cli("clean", workflow.recipe, *flags)
        assert {i.path for i in remote.list_files()} == {i.path for i in local.list_files()}
