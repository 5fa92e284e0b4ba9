"""The interface between the trainer and a loss."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class Targets(NamedTuple):
    rgb: Tensor  # [B, H, W, 3] in uint8
    ab: Tensor  # [B, P, 2], at the sampled pixels
    patch_indices: Tensor  # [B, P], the patch of each sampled pixel
    pairs: Tensor | None = None  # [B, W, W], the true OCCM
    noun_indices: Tensor | None = None  # [B, P], the word that each pixel shows, or -1
    dense_ab: Tensor | None = None  # [B, 2, h, w], at the size of the network's output


class Objective(nn.Module):
    """`forward(output, targets)` returns each loss in `weights`, as a mean over the photos.

    The trainer backpropagates the weighted sum of all losses once. It synchronizes an objective's
    parameters under DDP, and stores all of its state but the frozen parameters in checkpoints.
    """

    needs_dense_ab = False  # if true, `output.dense_ab` and `targets.dense_ab` are set
    uses_autocast = False  # if true, it runs in the precision of the network, and not in fp32

    def __init__(self, **weights: float) -> None:
        super().__init__()
        self.weights = weights

    def build_optimizers(self) -> list[torch.optim.Optimizer]:
        """Returns the optimizers of this objective's own parameters."""
        return []
