"""The split and `retrain.min_new_photos` as photos are added to a trained workdir."""

import shutil

from PIL import Image
from support import create_scene, read_latest_record, read_stage_manifest, write_scenes

from ct2.data.manifest import get_members
from ct2.data.shards import read_spans
from ct2.execution.dataset import ShardedDataset
from ct2.execution.records import list_records
from ct2.stages.shard import reading
from ct2.storage import parse_location


def get_val_names(workdir):
    return set(read_stage_manifest(workdir).query("split == 'val' and status == 'kept'")["name"])


def test_a_trained_photo_and_its_copy_stay_out_of_validation(
    workflow, workflow_copy, run_cli, tmp_path
):
    workdir, photos = (
        workflow_copy.workdir,
        write_scenes(tmp_path / "photos", [2, 3, 4, *range(200, 210)]),
    )
    Image.open(workflow.root / "train/scene.1.jpg").resize((96, 96)).save(photos / "copy.png")
    flags = "--data.train", photos, "--data.val", "none", "--data.val_share", 0.7
    # The split is first computed without the training, as if that had come later.
    (workdir / "train").rename(tmp_path / "train")
    run_cli("shard", *workflow_copy.arguments, *flags)
    before = get_val_names(workdir)
    trained = {"scene.2.jpg", "scene.3.jpg", "scene.4.jpg", "copy.png"}
    assert "copy.png" in before and len(before & trained) > 1
    (tmp_path / "train").rename(workdir / "train")
    run_cli("shard", *workflow_copy.arguments, *flags)
    assert get_val_names(workdir) == before - trained
    assert "already done" in run_cli("shard", *workflow_copy.arguments, *flags)


def test_val5k_keeps_the_files_that_validation_rejects(workflow, run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "VAL5K_PHOTOS", 4)
    val, workdir = write_scenes(tmp_path / "val", [50]), parse_location(tmp_path / "work")
    write_scenes(val, [51], mode="L")
    create_scene(50).save(val / "z-resaved.png")
    shutil.copy(val / "scene.51.jpg", val / "z-gray-copy.jpg")
    run_cli("shard", workflow.recipe, "--data.val", val, "--workdir", workdir)
    dataset = ShardedDataset(workdir, *list_records(workdir, "shard"))
    assert dataset.get_split("val")["name"].tolist() == ["scene.50.jpg"]
    members = get_members(dataset.get_val_files())
    jpegs = read_spans(workdir, [member.span for member in members])
    assert [member.name for member in members] == sorted(path.name for path in val.iterdir())
    assert jpegs[1] == jpegs[2] == (val / "scene.51.jpg").read_bytes()


def test_retraining_waits_for_min_new_photos(workflow, workflow_copy, run_cli, tmp_path):
    photos = write_scenes(shutil.copytree(workflow.root / "train", tmp_path / "photos"), [200, 201])
    for seed in (0, 200):  # copies are not new photos
        create_scene(seed).save(photos / f"copy{seed}.png")
    command = (
        "retrain",
        *workflow_copy.arguments,
        "--data.train",
        photos,
        "--retrain.min_new_photos",
    )
    stats = read_latest_record(workflow_copy.workdir, "stats")
    for flags in ([], ["--stage", "stats"], ["--stage", "train"], ["--stage", "promote"]):
        output = run_cli(*command, 3, *flags)
        assert "2 new training photos since version 1, fewer than" in output
    assert read_latest_record(workflow_copy.workdir, "stats") == stats
    write_scenes(photos, [202])
    run_cli(*command, 3, "--stage", "shard")
    assert "3 new training photos" in run_cli(*command, 3, "--stage", "stats")
    assert read_latest_record(workflow_copy.workdir, "stats") != stats
