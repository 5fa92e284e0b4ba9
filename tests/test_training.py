"""The trainer, its objectives, optimizers and checkpoints, and the sampler."""

import time

import numpy as np
import pyarrow as pa
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from random_vgg import create_vgg_weights
from support import (
    compute_gradients,
    create_photo,
    create_random_prior,
    create_tiny_network,
    create_tiny_spec,
    create_trainer,
    create_training_batch,
    flatten_tensors,
    predict_grids,
)

from ct2.color.tensors import gray_to_lightness
from ct2.data.sampler import Sampler
from ct2.errors import CT2Error, UsageError
from ct2.inference.kernels import compile_encoder
from ct2.inference.pipeline import NetworkInput
from ct2.models.directory import ModelDirectory
from ct2.networks.encoder import ImageEncoder
from ct2.storage import parse_location
from ct2.training.checkpoints import export_checkpoint, load_latest_checkpoint
from ct2.training.feature_cache import FeatureCache
from ct2.training.initial_model import build_initial_spec
from ct2.training.loop import run_training
from ct2.training.objective import Objective
from ct2.training.objectives import build_objectives
from ct2.training.optimizers import Muon
from ct2.training.settings import TrainSettings
from ct2.training.trainer import Trainer


class CriticObjective(Objective):
    """Uses dense ab, parameters, a buffer and an optimizer, as an adversarial loss would."""

    needs_dense_ab = True

    def __init__(self):
        super().__init__(critic=0.5)
        self.kernel = torch.nn.Parameter(torch.linspace(-1, 1, 18).view(1, 2, 3, 3))
        self.register_buffer("scale", torch.tensor(0.01))

    def build_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        optimizer.register_step_post_hook(lambda *_: self.scale.mul_(0.9))
        return [optimizer]

    def forward(self, output, targets):
        scores = torch.nn.functional.conv2d(output.dense_ab * self.scale, self.kernel)
        return {"critic": scores.square().mean()}


def create_adversarial_trainer(preset="fast", **settings):
    """Trains adapters with every objective. The VGG has random weights."""
    weights = dict.fromkeys(["lpips", "adversarial", "smoothness", "chroma"], 1.0)
    settings = {f"{name}_weight": weight for name, weight in weights.items()} | settings
    settings = TrainSettings(
        batch_size=5, precision="fp32", perceptual_size=32, lora_blocks=1, **settings
    )
    network = create_tiny_network(preset, lora_rank=4)
    objectives = build_objectives(network.config, settings, create_vgg_weights())
    return Trainer(network, objectives, settings, 6, torch.device("cpu"))


def create_critic_trainer(preset="fast", **settings):
    return create_trainer(preset, extra_objectives={"critic": CriticObjective()}, **settings)


TRAINER_FACTORIES = create_trainer, create_critic_trainer, create_adversarial_trainer


def run_steps(trainer, directory, stop_step=6, nan_step=None):
    """Returns the step reports. A weight becomes NaN before `nan_step`."""

    def iter_batches(first_step):
        for step in range(first_step, stop_step):
            if step == nan_step:
                trainer.network.transformer.norm.weight.data[0] = torch.nan
            yield create_training_batch(step)

    reports = []
    run_training(trainer, iter_batches, parse_location(directory), [], reports.append)
    return reports


def save_worker_gradients(rank, directory):
    dist.init_process_group("gloo", f"file://{directory}/rendezvous", rank=rank, world_size=2)
    batch = {key: values[rank::2] for key, values in create_training_batch(0).items()}
    trainers = (factory(accumulate=2, tune_blocks=1) for factory in TRAINER_FACTORIES)
    torch.save([compute_gradients(trainer, batch) for trainer in trainers], f"{directory}/{rank}")
    dist.destroy_process_group()


def test_two_workers_give_the_gradients_of_one_even_on_an_odd_batch(tmp_path):
    torch.multiprocessing.spawn(save_worker_gradients, (str(tmp_path),), 2)
    trainers = (factory(tune_blocks=1) for factory in TRAINER_FACTORIES)
    expected = [compute_gradients(trainer, create_training_batch(0)) for trainer in trainers]
    assert expected[1]["objectives.critic.kernel"].all()
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / str(rank)), expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("factory", "preset", "settings"),
    [
        (create_trainer, "fast", {"optimizer": "muon", "average": 0.9}),
        (create_trainer, "fast", {"optimizer": "adamw", "tune_blocks": 1}),
        (
            create_trainer,
            "paper",
            {"optimizer": "sgd", "tune_blocks": "all", "dropout": 0.1, "drop_path": 0.1},
        ),
        (create_critic_trainer, "fast", {}),
        (create_adversarial_trainer, "fast", {"average": 0.9}),
    ],
)
def test_resuming_skips_a_truncated_checkpoint_and_equals_an_uninterrupted_run(
    tmp_path, factory, preset, settings
):
    baseline, interrupted, resumed = (
        factory(preset, checkpoint_every=2, **settings) for _ in range(3)
    )
    run_steps(baseline, tmp_path / "baseline")
    run_steps(interrupted, tmp_path / "resumed", stop_step=5)
    latest = tmp_path / "resumed/step-00000004.safetensors"
    latest.write_bytes(latest.read_bytes()[:-100])
    assert [report.step for report in run_steps(resumed, tmp_path / "resumed")] == [4, 6]
    torch.testing.assert_close(resumed.state_dict(), baseline.state_dict(), rtol=0, atol=0)


def test_a_custom_objective_is_logged_and_optimized_but_not_exported(tmp_path, tiny_model):
    trainer, initial = create_critic_trainer(), CriticObjective()
    [report] = run_steps(trainer, tmp_path / "checkpoints")
    metrics = report.metrics
    assert metrics["loss_critic"] > 0
    built_in_loss = metrics["loss_classification"] + 10 * metrics["loss_smooth_l1"]
    assert metrics["loss"] == pytest.approx(built_in_loss + 0.5 * metrics["loss_critic"])

    root, base = parse_location(tmp_path), ModelDirectory.open(parse_location(tiny_model))
    state = load_latest_checkpoint(root / "checkpoints")
    assert (state["objectives.critic.kernel"] != initial.kernel).all()
    torch.testing.assert_close(state["objectives.critic.scale"], initial.scale * 0.9**6)
    export_checkpoint(root / "checkpoints", base, base.spec, root / "model")
    exported, original = (
        safetensors.torch.load_file(directory / "model.safetensors")
        for directory in (tmp_path / "model", tiny_model)
    )
    assert exported.keys() == original.keys()


def test_the_log_starts_with_a_validation_and_has_the_norm_the_wait_and_the_memory(tmp_path):
    def iter_batches(first_step):
        time.sleep(0.05)
        yield create_training_batch(0)

    trainer, reports = create_trainer(log_every=1, clip=0.001), []
    validation = [(np.asarray(create_photo()), "")]
    run_training(trainer, iter_batches, parse_location(tmp_path), validation, reports.append)
    assert [report.step for report in reports] == [0, 1]
    assert reports[0].metrics["val_psnr"] > 0 and reports[0].contact_sheet
    gradients = compute_gradients(create_trainer(), create_training_batch(0))
    metrics = reports[1].metrics
    assert metrics["gradient_norm"] == pytest.approx(flatten_tensors(gradients).norm().item(), 1e-3)
    assert 0 < metrics["data_wait_fraction"] < 1
    assert metrics["memory_gb"] > 0.1


def test_a_checkpoint_omits_the_frozen_vgg():
    names = create_adversarial_trainer().state_dict()
    assert not [name for name in names if "vgg" in name]
    assert [name for name in names if name.startswith("objectives.perceptual.discriminator.")]


@pytest.mark.parametrize("encoder", ["vit_base_patch16_siglip_224", "vit_wee_patch16_reg1_gap_256"])
def test_every_trained_parameter_of_a_vit_with_another_pooling_gets_a_gradient(encoder, tmp_path):
    network = create_tiny_network(encoder=encoder, encoder_depth=1)
    settings = TrainSettings(batch_size=5, precision="fp32", tune_blocks="all")
    objectives, device = build_objectives(network.config, settings), torch.device("cpu")
    gradients = compute_gradients(
        Trainer(network, objectives, settings, 1, device), create_training_batch(0)
    )
    assert not [name for name, gradient in gradients.items() if gradient is None]
    assert FeatureCache(tmp_path, network.encoder, bf16=False).width == network.encoder.width


def test_blocks_with_different_drop_path_rates_share_their_compiled_graphs():
    encoder, graphs = ImageEncoder(create_tiny_spec(encoder_depth=4).architecture, 0.5), []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    compile_encoder(encoder)
    with torch.compiler.set_stance(force_backend=record_graph):
        encoder(torch.rand(2, 1, 64, 64))
    torch.compiler.reset()
    assert len(graphs) == 2  # the first block has no drop path


def test_gradients_reach_the_network_through_dense_ab():
    trainer = create_critic_trainer(tune_blocks=1)
    trainer.module(create_training_batch(0))["critic"].backward()
    assert not [
        name for name, p in trainer.parameters.items() if p.grad is None or not p.grad.any()
    ]


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_dense_ab_equals_the_prediction_in_evaluation_mode(preset):
    trainer, batch, outputs = create_critic_trainer(preset), create_training_batch(0), []
    trainer.module.objectives["critic"].register_forward_pre_hook(
        lambda _, arguments: outputs.append(arguments[0])
    )
    inputs = list(map(NetworkInput, gray_to_lightness(torch.tensor(batch["gray"])).numpy()))
    with trainer.use_averaged_weights(), torch.no_grad():
        trainer.module(batch)
        expected = predict_grids(trainer.module.predictor, inputs)
    np.testing.assert_allclose(outputs[0].dense_ab.permute(0, 2, 3, 1), expected, atol=0.01)


def test_a_non_finite_loss_raises_and_keeps_the_last_checkpoint(tmp_path):
    with pytest.raises(CT2Error, match=r"not finite by step 4.*step 2 is kept"):
        run_steps(create_trainer(checkpoint_every=2), tmp_path, nan_step=3)
    state = load_latest_checkpoint(parse_location(tmp_path))
    assert state["step"] == 2
    assert all(tensor.isfinite().all() for tensor in state.values())


@pytest.mark.parametrize("level", [0, 255])
def test_a_uniform_black_or_white_batch_gives_a_finite_step(level):
    batch, trainer = create_training_batch(0), create_trainer()
    batch["rgb"][:], batch["gray"][:] = level, level
    assert trainer.train_step(batch).isfinite().all()
    assert trainer.has_finite_parameters()


@pytest.mark.parametrize(
    ("tune_blocks", "updated_prefixes"), [(0, ()), (1, ("blocks.1", "norm")), ("all", ("",))]
)
def test_tune_blocks_selects_the_updated_encoder_weights(tune_blocks, updated_prefixes):
    trainer = create_trainer(tune_blocks=tune_blocks)
    vit = trainer.network.encoder.vit
    before = {name: tensor.clone() for name, tensor in vit.state_dict().items()}
    trainer.train_step(create_training_batch(0))
    for name, tensor in vit.state_dict().items():
        assert torch.equal(tensor, before[name]) != name.startswith(updated_prefixes)


def test_cached_features_skip_the_encoder_and_give_the_same_gradients(tmp_path):
    cold, warm = create_trainer(cache=tmp_path, views=1), create_trainer(cache=tmp_path, views=1)
    batch = create_training_batch(0)
    expected = compute_gradients(cold, batch)
    warm.network.encoder.forward = None
    torch.testing.assert_close(compute_gradients(warm, batch), expected, rtol=0, atol=0)
    uncached = compute_gradients(create_trainer(), batch)
    torch.testing.assert_close(uncached, expected, rtol=0.02, atol=1e-3)


def test_the_schedule_matches_polynomial_lr():
    settings = TrainSettings(lr=1e-3, final_lr=0, warmup=0)
    optimizer = torch.optim.SGD([torch.zeros(1)], 1e-3)
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, 20, 0.9)
    for step in range(20):
        assert settings.get_learning_rate(step, 20) == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()


def test_muon_matches_the_torch_implementation():
    torch.manual_seed(0)
    actual, expected = (torch.nn.Parameter(torch.ones(64, 40)) for _ in range(2))
    optimizers = (
        Muon([{"params": [actual], "lr": 0.01, "weight_decay": 0.1}], bf16=False),
        torch.optim.Muon([expected], 0.01, 0.1, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(3):
        actual.grad = torch.randn(64, 40)
        expected.grad = actual.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (actual - expected).norm() < 0.05 * (expected - 1).norm()


@given(st.integers(1, 40), st.integers(1, 12), st.integers(1, 5), st.integers(0, 9))
def test_each_epoch_has_each_photo_once_on_any_number_of_workers(
    photo_count, batch_size, world_size, seed
):
    sampler = Sampler(
        None, pa.table({"content": [""] * photo_count}), seed, batch_size, 32, 8, 0.2, 0, None
    )
    steps = range(-(-2 * photo_count // batch_size))
    positions = sorted(
        position
        for step in steps
        for rank in range(world_size)
        for position in sampler.get_positions(step, rank, world_size)
    )
    assert positions == list(range(len(steps) * batch_size))
    for epoch in (positions[:photo_count], positions[photo_count : 2 * photo_count]):
        assert sorted(map(sampler.get_photo_index, epoch)) == list(range(photo_count))


def test_new_data_widens_the_masks_and_never_narrows_them():
    base, prior = create_tiny_spec(), create_random_prior(seed=1)
    spec = build_initial_spec({"temperature": 0.2}, prior, base)
    assert np.array_equal(
        spec.prior.get_mask_table(), base.prior.get_mask_table() | prior.get_mask_table()
    )
    assert (spec.architecture, spec.decoding.temperature) == (base.architecture, 0.2)
    with pytest.raises(UsageError, match=r"model\.preset is paper"):
        build_initial_spec({"preset": "paper"}, prior, base)
