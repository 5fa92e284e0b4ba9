"""LoRA adapters: training them, merging them, and storing a model that has them."""

import numpy as np
import pytest
import torch
from support import (
    create_photo,
    create_tiny_network,
    create_training_batch,
    predict_ab,
    predict_grids,
)

from ct2 import Colorizer
from ct2.errors import UsageError
from ct2.inference.pipeline import NetworkInput
from ct2.inference.torch_predictor import TorchPredictor
from ct2.models.directory import ModelDirectory
from ct2.models.references import resolve_model
from ct2.models.weights import load_network, save_model
from ct2.networks.lora import LoraLinear, is_adapter
from ct2.storage import parse_location
from ct2.training.initial_model import build_initial_spec, write_initial_model
from ct2.training.objectives import build_objectives
from ct2.training.settings import TrainSettings
from ct2.training.trainer import Trainer

LIGHTNESS = 100 * torch.rand(1, 1, 64, 64, generator=torch.Generator().manual_seed(0))


def randomize_adapters(network):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in network.named_parameters():
        if name.endswith("lora_up"):
            parameter.data = 0.2 * torch.randn(parameter.shape, generator=generator)
    return network


def test_lora_blocks_updates_only_the_adapters_of_the_last_blocks():
    network = create_tiny_network(lora_rank=4)
    settings = TrainSettings(batch_size=5, precision="fp32", lora_blocks=1)
    objectives = build_objectives(network.config, settings)
    trainer = Trainer(network, objectives, settings, 6, torch.device("cpu"))
    before = {name: tensor.clone() for name, tensor in network.encoder.vit.state_dict().items()}
    trainer.train_step(create_training_batch(0))
    for name, tensor in network.encoder.vit.state_dict().items():
        is_trained = name.startswith("blocks.1.") and is_adapter(name)
        assert torch.equal(tensor, before[name]) != is_trained, name


def test_inference_merges_the_adapters_and_gives_the_same_colors():
    network = create_tiny_network(lora_rank=4)
    unadapted, expected = (
        predict_ab(network, LIGHTNESS),
        predict_ab(randomize_adapters(network), LIGHTNESS),
    )
    assert (expected - unadapted).abs().mean() > 0.02
    predictor = TorchPredictor.optimize(network, "cpu", "fp32")
    assert not any(isinstance(module, LoraLinear) for module in network.modules())
    [actual] = predict_grids(predictor, [NetworkInput(LIGHTNESS[0, 0].numpy())])
    np.testing.assert_allclose(actual, expected[0], atol=0.002)


def test_adding_adapters_to_a_model_changes_no_color(tiny_model, tmp_path):
    base = ModelDirectory.open(parse_location(tiny_model))
    spec = build_initial_spec({"lora_rank": 4}, base.spec.prior, base.spec)
    settings = TrainSettings(lora_blocks="all")
    initial = write_initial_model(parse_location(tmp_path / "a"), spec, base, False, settings)
    actual, expected = (predict_ab(load_network(model), LIGHTNESS) for model in (initial, base))
    torch.testing.assert_close(actual, expected)
    with pytest.raises(UsageError, match=r"model\.lora_rank is 8"):
        build_initial_spec({"lora_rank": 8}, spec.prior, spec)
    with pytest.raises(UsageError, match=r"set model\.lora_rank"):
        write_initial_model(parse_location(tmp_path / "b"), base.spec, base, False, settings)


def test_a_small_export_keeps_the_adapters_and_omits_the_encoder(tmp_path):
    base, root = resolve_model("starter"), parse_location(tmp_path)
    rank = base.spec.architecture.lora_rank or 4
    spec = build_initial_spec({"lora_rank": rank}, base.spec.prior, base.spec)
    full = write_initial_model(root / "initial", spec, base, False, TrainSettings())
    network = randomize_adapters(load_network(full))
    save_model(network, spec, root / "full")
    assert len(save_model(network, spec, root / "small", small=True).read_weights()) < 1e7
    actual, expected = (
        np.asarray(Colorizer.load(tmp_path / name)(create_photo()), float)
        for name in ("small", "full")
    )
    assert np.abs(actual - expected).mean() < 0.2
