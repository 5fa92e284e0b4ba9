"""`ct2 export`."""

import json

import numpy as np
import pytest
from support import create_photo

from ct2 import Colorizer


@pytest.mark.parametrize("small", [False, True])
def test_an_exported_model_gives_the_same_colors(run_cli, tmp_path, monkeypatch, small):
    expected = Colorizer.load("starter")(create_photo())
    run_cli("export", "starter", "-o", tmp_path / "model", *["--small"] * small)
    assert bool(json.loads((tmp_path / "model/model.json").read_text())["from_hub"]) == small
    assert ((tmp_path / "model/model.safetensors").stat().st_size < 1e7) == small
    if not small:  # a complete model needs no hub
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert np.array_equal(Colorizer.load(tmp_path / "model")(create_photo()), expected)


def test_export_never_replaces_a_model(run_cli, tiny_model):
    weights = (tiny_model / "model.safetensors").read_bytes()
    assert "already holds a model" in run_cli("export", "starter", "-o", tiny_model, status=2)
    assert (tiny_model / "model.safetensors").read_bytes() == weights


def test_a_small_export_refuses_an_encoder_that_differs_from_the_pretrained_one(
    run_cli, tiny_model, tmp_path
):
    output = run_cli("export", tiny_model, "-o", tmp_path / "model", "--small", status=2)
    assert "encoder was trained" in output
    assert not (tmp_path / "model").exists()
