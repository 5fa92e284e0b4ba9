"""The CUDA path against the CPU's results. Skipped without a GPU."""

import numpy as np
import pytest
import torch
from support import (
    compute_gradients,
    create_photo,
    create_tiny_network,
    create_trainer,
    create_training_batch,
    flatten_tensors,
    predict_grids,
)

from ct2.color.lab import to_gray
from ct2.inference.pipeline import NetworkInput
from ct2.inference.torch_predictor import TorchPredictor
from ct2.models.tensor_files import deserialize_tensors, serialize_tensors

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PRESETS = ["fast", "paper", "lcoder-light", "lcoder-small"]
SETTINGS = {"tune_blocks": 1, "average": 0.9}


@pytest.mark.parametrize("preset", PRESETS)
def test_batched_predictions_match_the_cpu(preset):
    captions = ["a red hat", None, "a blue car beside a green house", "a dog"]
    inputs = [
        NetworkInput(to_gray(np.asarray(create_photo(seed, width, 64))) / np.float32(2.55), caption)
        for seed, (width, caption) in enumerate(zip((64, 96, 64, 64), captions, strict=True))
    ]

    def predict_ab(device, precision):
        predictor = TorchPredictor.optimize(create_tiny_network(preset), device, precision)
        return np.concatenate([ab.ravel() for ab in predict_grids(predictor, inputs)])

    expected = predict_ab("cpu", "fp32")
    assert np.abs(predict_ab("cuda", "fp32") - expected).mean() < 0.01
    # An untrained network amplifies bf16's rounding, so the CPU's own error is the reference.
    cpu_error, gpu_error = (
        np.abs(predict_ab(d, "bf16") - expected).mean() for d in ("cpu", "cuda")
    )
    assert gpu_error < 2 * cpu_error


@pytest.mark.filterwarnings("error:torch.compile failed")
def test_compiled_predictions_match_the_eager_ones():
    predictor = TorchPredictor.optimize(create_tiny_network(), "cuda", "fp32")
    inputs = [NetworkInput(np.full((64, 96), level, np.float32)) for level in (20, 50, 80)]
    expected = predict_grids(predictor, inputs)
    predictor.compile_network()
    np.testing.assert_allclose(predict_grids(predictor, inputs), expected, atol=0.05)


@pytest.mark.parametrize("preset", PRESETS)
def test_gradients_match_the_cpu(preset):
    batch = create_training_batch(0, preset)
    expected, actual = (
        flatten_tensors(compute_gradients(create_trainer(preset, device=device, **SETTINGS), batch))
        for device in ("cpu", "cuda")
    )
    assert (actual - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("preset", PRESETS)
def test_a_step_never_synchronizes_and_the_loss_decreases(preset):
    trainer = create_trainer(preset, device="cuda", precision="bf16", **SETTINGS)
    batch = create_training_batch(0, preset)
    losses = [trainer.train_step(batch)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses += [trainer.train_step(batch) for _ in range(5)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses[-1].sum() < losses[0].sum()


@pytest.mark.parametrize("optimizer", ["muon", "sgd"])
def test_resuming_from_a_checkpoint_matches_an_uninterrupted_run(optimizer):
    baseline, resumed = (
        create_trainer(device="cuda", optimizer=optimizer, **SETTINGS) for _ in range(2)
    )
    for step in range(4):
        baseline.train_step(create_training_batch(step))
        if step == 1:
            resumed.load_state_dict(deserialize_tensors(serialize_tensors(baseline.state_dict())))
        elif step > 1:
            resumed.train_step(create_training_batch(step))
    torch.testing.assert_close(resumed.state_dict(), baseline.state_dict(), rtol=0.01, atol=2e-3)


def test_a_batch_that_exceeds_gpu_memory_is_halved():
    predictor = TorchPredictor.optimize(create_tiny_network(), "cuda", "auto")
    predictor.info = predictor.info._replace(batch_size=256)
    levels = np.linspace(10, 90, 256)
    inputs = [NetworkInput(np.full((256, 256), level, np.float32)) for level in levels]
    expected = predict_grids(predictor, inputs)
    torch.cuda.empty_cache()
    memory_limit = torch.cuda.memory_reserved() + 2**29
    torch.cuda.set_per_process_memory_fraction(memory_limit / torch.cuda.mem_get_info()[1])
    try:
        actual = predict_grids(predictor, inputs)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > 0
    assert np.abs(np.subtract(actual, expected)).mean() < 0.5
