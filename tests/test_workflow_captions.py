"""The stages with a caption model."""

import json

import numpy as np
import pytest
from PIL import Image
from support import (
    TINY_RECIPE,
    create_scene,
    read_latest_record,
    to_arguments,
    write_tiny_clip,
)


@pytest.mark.slow
def test_the_workflow_trains_a_model_that_follows_captions(ray_cluster, run_cli, tmp_path):
    rng, captions = np.random.default_rng(0), {"missing.jpg": ["a red box"]}
    (tmp_path / "photos").mkdir()
    for index in range(30):
        pixels = np.asarray(create_scene(index)).copy()
        pixels[20:44, 20:44] = np.add((225, 70, 50), rng.integers(-9, 9, (24, 24, 1)))
        Image.fromarray(pixels).save(tmp_path / f"photos/{index}.png")
        captions |= {f"{index}.png": [f"A red box, number {index}."]} if index else {}
    (tmp_path / "captions.json").write_text(json.dumps(captions))
    (tmp_path / "tiny.yaml").write_text(TINY_RECIPE)
    flags = {
        "--workdir": tmp_path / "w", "--data.train": tmp_path / "photos", "--data.val_share": 0.2,
        "--data.captions": tmp_path / "captions.json", "--model.preset": "lcoder-light",
        "--model.text_depth": 1, "--train.steps": 150, "--train.recolor": 1, "--stats.coverage": 1,
        "--train.checkpoint_every": 150, "--model.luminance_selection": "false",
        "--evaluate.metrics": "r_precision", "--evaluate.clip": write_tiny_clip(tmp_path / "clip"),
    }  # fmt: skip
    output = run_cli("run", tmp_path / "tiny.yaml", *to_arguments(flags))
    assert "1 captions have no photo" in output
    assert "1 no caption" in output
    scores = read_latest_record(tmp_path / "w", "evaluate")["outputs"]["scores"]["model"]
    assert scores["occm_accuracy"]["value"] == 1
    assert scores["swap_followed"]["value"] > 0.8
    assert scores["swap_area"]["value"] < 0.5
    assert "r_precision" in scores
