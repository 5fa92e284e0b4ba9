"""LoRA, the perceptual objectives and mixed crop shapes on Ray Train."""

import mlflow
import pytest
import safetensors.torch
from support import TINY_RECIPE, read_latest_record, to_arguments, write_scenes

pytestmark = pytest.mark.slow


def test_two_workers_train_adapters_against_a_discriminator(ray_cluster, run_cli, tmp_path):
    (recipe := tmp_path / "tiny.yaml").write_text(TINY_RECIPE)
    flags = {
        "--workdir": tmp_path / "w", "--data.train": write_scenes(tmp_path / "train", range(12)),
        "--data.val": write_scenes(tmp_path / "val", range(50, 53)), "--model.lora_rank": 4,
        "--train.lora_blocks": "all", "--train.lpips_weight": 10, "--train.adversarial_weight": 1,
        "--train.smoothness_weight": 1, "--train.chroma_weight": 1, "--train.perceptual_size": 32,
        "--train.damage": 0.5, "--train.max_aspect": 2, "--train.steps": 10, "--train.workers": 2,
    }  # fmt: skip
    for stage in ("shard", "stats", "train"):
        run_cli(stage, recipe, *to_arguments(flags))
    record = read_latest_record(tmp_path / "w", "train")
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/w/mlflow.db")
    metrics = client.get_run(record["run_id"]).data.metrics
    assert metrics["loss_discriminator"] < 0.69 < metrics["loss_adversarial"]
    assert [m.step for m in client.get_metric_history(record["run_id"], "val_psnr")] == [0, 10]
    tensors = safetensors.torch.load_file(record["directory"] / "model/model.safetensors")
    assert tensors["encoder.vit.blocks.0.attn.qkv.lora_up"].any()
    assert not [name for name in tensors if "vgg" in name or "discriminator" in name]
