"""SGD, AdamW and Muon, with the encoder at its own learning rate and decay on matrices only."""

from typing import Any

import torch
from torch import Tensor, nn

from ct2.training.settings import TrainSettings

_MUON_MOMENTUM = 0.95
_MIN_MUON_DIMENSION = 32


def build_optimizers(
    parameters: dict[str, nn.Parameter], settings: TrainSettings, bf16: bool
) -> list[torch.optim.Optimizer]:
    matrices = {
        name: parameter
        for name, parameter in parameters.items()
        if settings.optimizer == "muon"
        and not name.startswith("encoder.")  # its pretraining used AdamW
        and not name.startswith("language.grounding.")  # a linear probe, on few labels
        and parameter.ndim in (2, 4)
        and min(len(parameter), parameter[0].numel()) >= _MIN_MUON_DIMENSION
    }
    if not any(name.startswith("language.") for name in parameters):
        settings = settings.model_copy(update={"base_lr_scale": 1})  # it applies to caption models
    others = _build_groups({k: p for k, p in parameters.items() if k not in matrices}, settings)
    if settings.optimizer == "sgd":
        return [torch.optim.SGD(others, settings.lr, settings.momentum, nesterov=True, fused=True)]
    adamw = torch.optim.AdamW(others, settings.lr, (settings.momentum, 0.99), fused=True)
    return [adamw, Muon(_build_groups(matrices, settings), bf16)] if matrices else [adamw]


class Muon(torch.optim.Optimizer):
    """Momentum, orthogonalized for each matrix (Jordan et al. 2024), at AdamW's step size.

    torch's implementation rejects convolution kernels, and uses bf16 even where it is emulated.
    """

    def __init__(self, groups: list[dict[str, Any]], bf16: bool) -> None:
        super().__init__(groups, {"lr": 0.0})
        self.dtype = torch.bfloat16 if bf16 else torch.float32

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state["momentum"] = torch.zeros_like(parameter)
                state["momentum"].lerp_(parameter.grad, 1 - _MUON_MOMENTUM)
                nesterov = parameter.grad.lerp(state["momentum"], _MUON_MOMENTUM).flatten(1)
                update = _orthogonalize(nesterov.to(self.dtype)).reshape(parameter.shape)
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.add_(update, alpha=-group["lr"] * 0.2 * max(nesterov.shape) ** 0.5)


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Applies five Newton-Schulz steps, which move every singular value close to 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize(matrix.T).T
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def _build_groups(parameters: dict[str, nn.Parameter], settings: TrainSettings) -> list[dict]:
    grouped: dict[tuple[float, float], list[nn.Parameter]] = {}
    lr_scales = {"encoder": settings.encoder_lr_scale, "language": 1.0}
    for name, parameter in parameters.items():
        lr_scale = lr_scales.get(name.partition(".")[0], settings.base_lr_scale)
        decay = settings.weight_decay if parameter.ndim in (2, 4) else 0.0
        grouped.setdefault((lr_scale, decay), []).append(parameter)
    return [
        {"params": members, "lr_scale": lr_scale, "weight_decay": decay}
        for (lr_scale, decay), members in grouped.items()
    ]
