"""The objectives on the decoded image."""

import math

import pytest
import torch
from random_vgg import create_vgg_weights
from support import create_training_batch

from ct2.color.tensors import rgb_to_lab
from ct2.networks.network import TrainingOutput
from ct2.training.objective import Targets
from ct2.training.perceptual import ChromaObjective, PerceptualObjective, SmoothnessObjective
from ct2.training.settings import TrainSettings

RGB = torch.tensor(create_training_batch(0)["rgb"][:2, ::2, ::2])
TRUE_AB = rgb_to_lab(RGB)[..., 1:].permute(0, 3, 1, 2)


def compute_losses(objective, predicted, true=TRUE_AB):
    output = TrainingOutput(None, None, None, None, predicted)
    return objective(output, Targets(RGB, None, None, dense_ab=true))


def create_perceptual_objective():
    settings = TrainSettings(lpips_weight=1, adversarial_weight=1, perceptual_size=32)
    return PerceptualObjective(create_vgg_weights(), settings)


def test_the_true_colors_have_no_lpips_and_cannot_be_discriminated():
    losses = compute_losses(create_perceptual_objective(), TRUE_AB)
    expected = {"lpips": 0, "adversarial": math.log(2), "discriminator": math.log(2)}
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", ["lpips", "adversarial", "discriminator"])
def test_each_loss_trains_either_the_colors_or_the_discriminator(name):
    objective, ab = create_perceptual_objective(), (TRUE_AB / 2).requires_grad_()
    compute_losses(objective, ab)[name].backward()
    has_gradients = {p.grad is not None for p in objective.discriminator.parameters()}
    assert (has_gradients, ab.grad is None) == ({name == "discriminator"}, name == "discriminator")


def test_a_trained_discriminator_pushes_dull_colors_toward_the_true_ones():
    objective, ab = create_perceptual_objective(), TRUE_AB / 4
    [optimizer] = objective.build_optimizers()
    for _ in range(6):
        compute_losses(objective, ab)["discriminator"].backward()
        optimizer.step()
        optimizer.zero_grad()
    losses = compute_losses(objective, ab.requires_grad_())
    assert losses["discriminator"] < 0.65 < math.log(2) < losses["adversarial"]
    losses["adversarial"].backward()
    assert (ab.grad * (TRUE_AB - ab)).sum() < 0


def test_smoothness_penalizes_a_stain_but_not_another_color_of_a_whole_object():
    true = torch.zeros(1, 2, 32, 32)
    true[:, 0, :, 16:] = 40
    stained = true.clone()
    stained[:, 1, 8:16, 4:12] = 30
    objective = SmoothnessObjective()
    assert compute_losses(objective, -2 * true, true)["smoothness"] < 1e-6
    assert compute_losses(objective, stained, true)["smoothness"] > 0.05


def test_the_chroma_loss_ignores_hue_and_has_a_finite_gradient_at_gray():
    objective, gray = ChromaObjective(), torch.zeros_like(TRUE_AB).requires_grad_()
    assert compute_losses(objective, -TRUE_AB.flip(1))["chroma"] < 1e-6
    loss = compute_losses(objective, gray)["chroma"]
    loss.backward()
    assert loss > 0.5 and gray.grad.isfinite().all()
