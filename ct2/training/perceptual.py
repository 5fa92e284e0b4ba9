"""Objectives on the decoded image, for colors that look real rather than average."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from ct2.color.tensors import lab_to_rgb, rgb_to_lab
from ct2.metrics.extractors import Vgg
from ct2.networks.network import TrainingOutput
from ct2.training.objective import Objective, Targets
from ct2.training.settings import TrainSettings

_AB_UNIT = 20.0  # a typical chroma, which makes the losses about 1
_SAME_COLOR_DISTANCE = 5.0  # in ab units
_NEIGHBOR_OFFSETS = (1 / 32, 1 / 8)  # fractions of the image's side
_DISCRIMINATOR_WIDTH, _DISCRIMINATOR_LR = 128, 3e-4


class PerceptualObjective(Objective):
    """LPIPS, and optionally an adversarial loss on the same VGG-16 features.

    The discriminator compares the two colorings of one photo at each position, so it need not
    learn the content first. Both of its losses come from one backward pass: each sees the other
    side's tensors detached.
    """

    needs_dense_ab = uses_autocast = True

    def __init__(self, vgg_weights: dict[str, Tensor], settings: TrainSettings) -> None:
        super().__init__(lpips=settings.lpips_weight)
        self.vgg, self.size = Vgg(vgg_weights).requires_grad_(False), settings.perceptual_size
        self.vgg.to(memory_format=torch.channels_last)
        self.discriminator = None
        if settings.adversarial_weight:
            self.weights |= {"adversarial": settings.adversarial_weight, "discriminator": 1.0}
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(settings.seed)
                self.discriminator = _Discriminator([len(w) for w in self.vgg.linear][1:])

    def build_optimizers(self) -> list[torch.optim.Optimizer]:
        if self.discriminator is None:
            return []
        parameters = self.discriminator.parameters()
        return [torch.optim.AdamW(parameters, _DISCRIMINATOR_LR, (0.5, 0.99), fused=True)]

    def forward(self, output: TrainingOutput, targets: Targets) -> dict[str, Tensor]:
        assert output.dense_ab is not None and targets.dense_ab is not None
        lightness = self._resize_lightness(targets.rgb)
        fake, real = (
            self.vgg.extract_features(_render_image(lightness, ab))[0]
            for ab in (output.dense_ab, targets.dense_ab)
        )
        losses = {"lpips": self.vgg.compute_lpips(fake, real).mean()}
        if self.discriminator is None:
            return losses
        fake, real = fake[1:], real[1:]  # the first layer has the most pixels and the least context
        frozen = {name: p.detach() for name, p in self.discriminator.named_parameters()}
        real_logits = self.discriminator(real)
        fake_logits = functional_call(self.discriminator, frozen, (fake,))
        detached_logits = self.discriminator([features.detach() for features in fake])
        return losses | {
            "adversarial": _rank_logits(fake_logits, [logits.detach() for logits in real_logits]),
            "discriminator": _rank_logits(real_logits, detached_logits),
        }

    def _resize_lightness(self, rgb: Tensor) -> Tensor:
        """Returns the undamaged L* [B, 1, h, w], with an area of about `size`²."""
        scale = self.size / math.sqrt(rgb.shape[1] * rgb.shape[2])
        size = [round(side * scale) for side in rgb.shape[1:3]]
        resized = F.interpolate(rgb.permute(0, 3, 1, 2).float(), size, mode="area")
        return rgb_to_lab(resized.round().permute(0, 2, 3, 1))[:, None, ..., 0]


class SmoothnessObjective(Objective):
    """Penalizes a color difference between two pixels whose true colors are equal: a stain."""

    needs_dense_ab = True

    def forward(self, output: TrainingOutput, targets: Targets) -> dict[str, Tensor]:
        assert output.dense_ab is not None and targets.dense_ab is not None
        losses = []
        for dim in (2, 3):
            for fraction in _NEIGHBOR_OFFSETS:
                offset = math.ceil(fraction * output.dense_ab.shape[dim])
                predicted = _compute_distances(output.dense_ab, dim, offset)
                true = _compute_distances(targets.dense_ab, dim, offset)
                is_same = (-(true / _SAME_COLOR_DISTANCE).square()).exp()
                losses.append((is_same * (predicted - true).relu()).mean())
        return {"smoothness": torch.stack(losses).mean() / _AB_UNIT}


class ChromaObjective(Objective):
    """Matches each photo's RMS chroma, because the other losses prefer gray where unsure."""

    needs_dense_ab = True

    def forward(self, output: TrainingOutput, targets: Targets) -> dict[str, Tensor]:
        assert output.dense_ab is not None and targets.dense_ab is not None
        predicted, true = (
            (ab.square().sum(dim=1).mean(dim=(1, 2)) + 1e-3).sqrt()
            for ab in (output.dense_ab, targets.dense_ab)
        )
        return {"chroma": F.mse_loss(predicted / _AB_UNIT, true / _AB_UNIT)}


class _Discriminator(nn.Module):
    """One small convolutional head for each layer's unit-length features."""

    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.heads = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(width, _DISCRIMINATOR_WIDTH, 1),
                nn.LeakyReLU(0.2),
                nn.Conv2d(_DISCRIMINATOR_WIDTH, _DISCRIMINATOR_WIDTH, 3, stride=2, padding=1),
                nn.LeakyReLU(0.2),
                # A bias would cancel between the two images, and so get no gradient.
                nn.Conv2d(_DISCRIMINATOR_WIDTH, 1, 3, padding=1, bias=False),
            )
            for width in widths
        ).to(memory_format=torch.channels_last)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        pairs = zip(self.heads, features, strict=True)
        return [head(x * math.sqrt(x.shape[1])).float() for head, x in pairs]


def _render_image(lightness: Tensor, ab: Tensor) -> Tensor:
    """Returns sRGB [B, 3, h, w]. True and predicted ab are blurred alike, to hide their sharpness."""
    blurred = F.avg_pool2d(ab, 3, stride=1, padding=1, count_include_pad=False)
    resized = F.interpolate(blurred, lightness.shape[2:], mode="bilinear")
    lab = torch.cat([lightness, resized], dim=1).permute(0, 2, 3, 1)
    return lab_to_rgb(lab).permute(0, 3, 1, 2)


def _rank_logits(higher: list[Tensor], lower: list[Tensor]) -> Tensor:
    """Returns the logistic loss of `higher` exceeding `lower`; it is log 2 where they are equal."""
    pairs = zip(higher, lower, strict=True)
    return torch.stack([F.softplus(low - high).mean() for high, low in pairs]).mean()


def _compute_distances(ab: Tensor, dim: int, offset: int) -> Tensor:
    length = ab.shape[dim] - offset
    differences = ab.narrow(dim, offset, length) - ab.narrow(dim, 0, length)
    return (differences.square().sum(dim=1) + 1e-3).sqrt()
