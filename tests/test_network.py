"""The optimized network against a direct implementation of the paper's equations."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import create_preset_spec, create_tiny_network, predict_ab, predict_grids
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from ct2.color.lab import to_lab
from ct2.color.tokens import TOKEN_AB
from ct2.inference.pipeline import NetworkInput
from ct2.inference.torch_predictor import TorchPredictor
from ct2.networks.ct2 import CT2
from ct2.training.objective import Targets
from ct2.training.objectives import RegressionObjective, TokenObjective

AB = torch.tensor(TOKEN_AB)


def create_lightness(height=64, width=48):
    coarse = 100 * torch.rand(2, 1, 4, 3, generator=torch.Generator().manual_seed(1))
    return F.interpolate(coarse, (height, width), mode="bilinear")


def compute_color_mask(network, lightness):
    """Returns M_c as [B, H, W, 313]."""
    table = torch.tensor(network.config.prior.get_mask_table())
    return table[torch.bucketize(lightness[:, 0], torch.tensor([25, 50, 75]), right=True)]


def compute_reference_logits(network, lightness):
    """Equations 1 to 5, with one joint sequence and dense masks."""
    architecture, decoder = network.config.architecture, network.transformer
    batch, rows, columns = len(lightness), lightness.shape[2] // 16, lightness.shape[3] // 16
    patch_count = rows * columns

    def convolve_tokens(layer, tokens):
        grid = tokens.mT.reshape(batch, -1, rows, columns)
        return (
            F.conv2d(grid, layer.weight, layer.bias, padding=1, groups=layer.groups).flatten(2).mT
        )

    patches = decoder.project(network.encoder(lightness))
    patches = patches + convolve_tokens(decoder.position, patches)
    tokens, position = network.color_encoder.tokens[0], network.color_encoder.position
    i, j = ((AB + 110) / 10).long().T
    plane = torch.zeros(tokens.shape[1], 23, 23)
    plane[:, i, j] = tokens.T
    plane = F.conv2d(plane, position.weight, position.bias, padding=1, groups=len(plane))
    x = torch.cat([patches, (tokens + plane[:, i, j].T).expand(batch, -1, -1)], dim=1)

    pixel_mask = compute_color_mask(network, lightness)
    union = pixel_mask.reshape(batch, rows, 16, columns, 16, 313).any(4).any(2)
    allowed = torch.ones(batch, patch_count + 313, patch_count + 313, dtype=torch.bool)
    allowed[:, :patch_count, patch_count:] = union.reshape(batch, patch_count, 313)
    allowed[:, patch_count:, :patch_count] = (
        False if architecture.shared_colors else allowed[:, :patch_count, patch_count:].mT
    )
    mask = torch.where(allowed, 0, -math.inf)
    for block in decoder.blocks:
        q, k, v = (part.split(64, dim=2) for part in block.attn.qkv(block.norm1(x)).chunk(3, dim=2))
        heads = [(mask + q[h] @ k[h].mT / 8).softmax(dim=2) @ v[h] for h in range(len(q))]
        x = x + block.attn.proj(torch.cat(heads, dim=2))
        x = x + block.mlp(block.norm2(x))
    patches = decoder.norm(convolve_tokens(decoder.patch_out, x[:, :patch_count]))
    colors = decoder.norm(decoder.color_out(x[:, patch_count:])) @ network.query.color_map.weight.T

    pixels = network.upsampler(patches.mT.reshape(batch, -1, rows, columns), lightness, None)
    downsampled = F.avg_pool2d(lightness, 16 // network.pixels_per_patch)
    pixels = pixels @ network.query.pixel_map.weight.T
    cosines = (pixels / pixels.norm(dim=2, keepdim=True)) @ (
        colors / colors.norm(dim=2, keepdim=True)
    ).mT
    return network.query.calibrate(cosines).masked_fill(
        ~compute_color_mask(network, downsampled).flatten(1, 2), -math.inf
    )


def compute_reference_labels(ab):
    distance = ((ab[..., None, :] - AB) ** 2).sum(dim=-1).double()
    sorted_distance, tokens = distance.sort(dim=-1)
    weights = torch.exp(-(sorted_distance[..., :5] - sorted_distance[..., :1]) / (2 * 5**2))
    dense = torch.zeros_like(distance).scatter(-1, tokens[..., :5], weights)
    return (dense / dense.sum(dim=-1, keepdim=True)).float()


def build_loss(network, weighted):
    """Returns equation 9 as a function of the network's output and the true ab."""
    objectives = TokenObjective(network.config, weighted), RegressionObjective(smooth_l1=10)
    return lambda output, ab: sum(
        objective.weights[name] * loss
        for objective in objectives
        for name, loss in objective(output, Targets(None, ab, None)).items()
    )


@pytest.mark.parametrize("preset", ["paper", "fast"])
def test_prediction_follows_equations_1_to_6(preset):
    network, lightness = create_tiny_network(preset, width=128), create_lightness()
    decoding = network.config.decoding
    with torch.no_grad():
        logits = compute_reference_logits(network, lightness)
        expected = (logits / decoding.temperature).softmax(dim=2) @ AB
        actual = predict_ab(network, lightness).flatten(1, 2)
    assert expected.std(dim=1).min() > 1
    gain = (expected.norm(dim=2, keepdim=True).clamp(max=40) / 20) ** decoding.emphasis
    torch.testing.assert_close(actual, expected * gain * decoding.saturation, atol=0.02, rtol=0)


def test_folding_the_last_layers_of_a_wide_decoder_keeps_its_colors():
    network, lightness = create_tiny_network("paper", width=448, depth=1), create_lightness(32, 32)
    with torch.no_grad():
        expected = (compute_reference_logits(network, lightness) / 0.38).softmax(dim=2) @ AB
        actual = predict_ab(network, lightness).flatten(1, 2)
    assert (actual - expected).abs().mean() < 0.01 * expected.std(dim=1).mean()


@pytest.mark.parametrize("preset", ["paper", "fast"])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_sampled_loss_has_the_gradient_of_equations_7_to_9(preset, weighted):
    network, lightness = create_tiny_network(preset), create_lightness(32, 32)
    pixel_count = math.prod(network.get_output_size(lightness))
    torch.manual_seed(0)
    ab, indices = 100 * torch.rand(2, pixel_count, 2) - 45, torch.randperm(pixel_count)[:50]
    output = network(lightness, indices.expand(2, -1))
    actual = build_loss(network, weighted)(output, ab[:, indices])

    logits = compute_reference_logits(network, lightness)[:, indices]
    labels = compute_reference_labels(ab)[:, indices]
    valid = (labels > 0) & logits.isfinite()
    assert (valid != (labels > 0)).any(), "some true colors should be masked"
    log_p = logits.log_softmax(dim=2).masked_fill(~valid, 0)
    per_pixel = -((log_p - labels.masked_fill(~valid, 1).log()) * labels).sum(dim=2)
    if weighted:
        class_weights = torch.tensor(network.config.prior.class_weights)
        per_pixel = per_pixel * class_weights[labels.argmax(dim=2)]
    decoded = output.ab if preset == "paper" else logits.softmax(dim=2) @ AB
    error = (decoded - ab[:, indices]).abs() / 110
    expected = per_pixel.mean() + 10 * torch.where(error < 1, error**2 / 2, error - 0.5).mean()

    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    parameters = list(network.parameters())
    gradients = (torch.autograd.grad(x, parameters, retain_graph=True) for x in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-4)


@given(arrays(np.uint8, (200, 3)), st.integers(0, 100))
def test_the_label_table_finds_the_five_nearest_tokens(extremes, seed):
    rgb = np.concatenate(
        [extremes, np.random.default_rng(seed).integers(0, 256, (500, 3), np.uint8)]
    )
    ab = torch.tensor(to_lab(rgb)[:, 1:])
    tokens, weights = TokenObjective(create_preset_spec("fast"), False).compute_soft_labels(ab)
    distance = ((ab[:, None] - AB) ** 2).sum(dim=2)
    torch.testing.assert_close(distance.gather(1, tokens), distance.sort(dim=1).values[:, :5])
    torch.testing.assert_close(
        weights, compute_reference_labels(ab).topk(5).values, atol=1e-4, rtol=0
    )


def test_training_allocates_no_tensor_of_all_pixels_by_all_tokens():
    network, sizes = create_tiny_network("paper").train(), []

    class SizeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and 313 in result.shape:
                sizes.append(result.numel())
            return result

    compute_loss = build_loss(network, weighted=True)
    with SizeRecorder():
        output = network(create_lightness(64, 64), torch.arange(32).expand(2, -1))
        compute_loss(output, torch.zeros(2, 32, 2)).backward()
    assert 0 < max(sizes) < 2 * 64 * 64 * 313 / 10


def test_the_presets_have_their_documented_parameter_and_flop_counts():
    with torch.device("meta"):
        parameter_count = sum(p.numel() for p in CT2(create_preset_spec("paper")).parameters())
    unused_classifier_count = 1_025_000
    assert round((parameter_count + unused_classifier_count) / 1e6) == 463
    fast = CT2(create_preset_spec("fast"))
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        predict_ab(fast, create_lightness(224, 224)[:1])
    assert 13e9 < counter.get_total_flops() < 16e9


@pytest.mark.parametrize("preset", ["paper", "fast"])
def test_each_ablation_removes_its_module(preset):
    lightness, pixel_indices = create_lightness(), torch.arange(100).expand(2, -1)

    def compute_token_gradient(network):
        """Returns the gradient of the patches with respect to the color tokens, or None."""
        features = network.encode_image(lightness)
        grid = network.embed_pixels(features, lightness, None, pixel_indices).grid
        total = (grid.square() * torch.rand(64, 1, 1)).sum()
        return torch.autograd.grad(total, network.color_encoder.tokens, allow_unused=True)[0]

    assert create_tiny_network(preset)(lightness, pixel_indices).logits.min() < -1000
    unmasked = create_tiny_network(preset, luminance_selection=False)
    assert unmasked(lightness, pixel_indices).logits.min() > -100
    assert compute_token_gradient(create_tiny_network(preset)) is not None
    assert compute_token_gradient(create_tiny_network(preset, color_attention=False)) is None
    network = create_tiny_network(preset, color_query=False)
    network(lightness, pixel_indices).logits.sum().backward()
    assert network.transformer.color_out.weight.grad is None


def test_bf16_stays_close_to_fp32():
    inputs = [NetworkInput(create_lightness()[0, 0].numpy())]
    [fp32], [bf16] = (
        predict_grids(TorchPredictor.optimize(create_tiny_network(), "cpu", precision), inputs)
        for precision in ("fp32", "bf16")
    )
    assert 0 < np.abs(fp32 - bf16).mean() < 0.02 * np.abs(fp32).mean()


def snapshot_attributes(network):
    """Returns every module's attributes, with copied containers and tensor versions."""

    def snapshot_value(value):
        if isinstance(value, dict):
            return {key: snapshot_value(item) for key, item in value.items()}
        if isinstance(value, list | set | tuple):
            return list(map(snapshot_value, value))
        return (id(value), value._version) if isinstance(value, torch.Tensor) else value

    return {name: snapshot_value(vars(module)) for name, module in network.named_modules()}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("preset", ["paper", "lcoder-light", "lcoder-small"])
def test_a_forward_pass_mutates_no_module_attribute(preset, precision):
    predictor = TorchPredictor.optimize(create_tiny_network(preset), "cpu", precision)
    lightness, before = create_lightness(32, 48), snapshot_attributes(predictor.network)
    predictor.predict([NetworkInput(lightness[0, 0].numpy(), "a red hat")])
    assert snapshot_attributes(predictor.network) == before
    with predictor.enter_autocast():
        tokens = predictor.tokenize_captions(["a red hat", "a dog"])
        predictor.network(lightness, torch.arange(9).expand(2, -1), tokens, dense=True)
    assert snapshot_attributes(predictor.network) == before
