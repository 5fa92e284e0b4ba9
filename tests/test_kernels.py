"""The selected kernels against the default ones."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    compute_gradients,
    create_tiny_network,
    create_trainer,
    create_training_batch,
    flatten_tensors,
    predict_ab,
    predict_grids,
)

from ct2.inference.kernels import disable_tf32, select_attention_kernels
from ct2.inference.pipeline import NetworkInput
from ct2.inference.torch_predictor import TorchPredictor


@pytest.fixture
def fused_kernel(monkeypatch):
    """A spy on torch's fused attention."""
    spy = Mock(wraps=F.scaled_dot_product_attention)
    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    return spy


def set_amx_support(monkeypatch, is_supported):
    capabilities = dict(torch.cpu.get_capabilities()) | {"amx_bf16": is_supported}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)


@pytest.mark.parametrize("preset", ["paper", "lcoder-light", "lcoder-small"])
def test_unfused_kernels_predict_the_same_ab(monkeypatch, fused_kernel, preset):
    network, captions = create_tiny_network(preset), ["a red hat", "a blue car in a field"]
    lightness = 100 * torch.rand(2, 1, 32, 48, generator=torch.Generator().manual_seed(0))
    expected = predict_ab(network, lightness, captions)
    assert fused_kernel.called
    fused_kernel.reset_mock()
    set_amx_support(monkeypatch, False)
    select_attention_kernels(network, torch.device("cpu"), bf16=True)
    actual = predict_ab(network, lightness, captions)  # in fp32, for a tight tolerance
    assert not fused_kernel.called
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)


def test_unfused_kernels_give_the_same_gradients_with_activation_checkpointing(
    monkeypatch, fused_kernel
):
    def compute_flat_gradients(has_amx, autocast):
        set_amx_support(monkeypatch, has_amx)
        fused_kernel.reset_mock()
        trainer, hook = create_trainer(tune_blocks="all", precision="bf16"), Mock(return_value=None)
        trainer.module.predictor.bf16 = autocast
        trainer.network.encoder.vit.blocks[0].norm1.register_forward_pre_hook(hook)
        gradients = compute_gradients(trainer, create_training_batch(0))
        assert hook.call_count == 2  # the backward pass recomputes the block
        assert fused_kernel.called == has_amx
        return flatten_tensors(gradients)

    expected = compute_flat_gradients(has_amx=True, autocast=False)
    actual = compute_flat_gradients(has_amx=False, autocast=False)
    assert (actual - expected).norm() < 1e-3 * expected.norm()
    # bf16 rounding alone changes these gradients by about 12%, so compare the two errors.
    fused_error, unfused_error = (
        (compute_flat_gradients(has_amx, autocast=True) - expected).norm()
        for has_amx in (True, False)
    )
    assert unfused_error < 1.5 * fused_error


@pytest.mark.parametrize(
    ("device", "bf16", "expected"),
    [("cuda", False, False), ("cuda", True, True), ("cpu", False, True)],
)
def test_only_fp32_on_a_gpu_disables_tf32(monkeypatch, device, bf16, expected):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    disable_tf32(torch.device(device), bf16)
    assert torch.backends.cudnn.allow_tf32 is expected


@pytest.fixture
def eager_predictor():
    yield TorchPredictor(create_tiny_network().eval())
    torch.compiler.reset()


def create_inputs(count, shape):
    rng = np.random.default_rng(count)
    return [NetworkInput(100 * rng.random(shape, np.float32)) for _ in range(count)]


def test_one_compiled_graph_serves_every_batch_size_and_shape(eager_predictor):
    eager_predictor.info = eager_predictor.info._replace(batch_size=8)
    batches = [create_inputs(3, (48, 80)), create_inputs(8, (96, 64))]
    expected = [predict_grids(eager_predictor, batch) for batch in batches]
    graphs = []
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
        eager_predictor.compile_network()
        actual = [predict_grids(eager_predictor, batch) for batch in batches]
    assert len(graphs) == 1
    for each in zip(actual, expected, strict=True):
        np.testing.assert_allclose(*each, atol=1e-3)


def test_inference_continues_after_a_failed_compilation(eager_predictor):
    def raise_error(graph, inputs):
        raise RuntimeError("no C compiler")

    inputs = create_inputs(2, (48, 80))
    expected = predict_grids(eager_predictor, inputs)
    with torch.compiler.set_stance(force_backend=raise_error):
        with pytest.warns(UserWarning, match="(?s)torch.compile failed.*no C compiler"):
            eager_predictor.compile_network()
        np.testing.assert_array_equal(predict_grids(eager_predictor, inputs), expected)
