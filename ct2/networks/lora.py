"""Low-rank adaptation (LoRA, Hu et al. 2021): a weight plus a product of two thin matrices."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LoraLinear(nn.Linear):
    """Keeps `weight` and `bias` under their names, so pretrained checkpoints load unchanged."""

    def __init__(self, linear: nn.Linear, rank: int) -> None:
        super().__init__(linear.in_features, linear.out_features, device="meta")
        self.weight, self.bias = linear.weight, linear.bias
        self.lora_down = nn.Parameter(torch.empty(rank, self.in_features))
        self.lora_up = nn.Parameter(torch.zeros(self.out_features, rank))
        nn.init.normal_(self.lora_down, std=self.in_features**-0.5)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.compute_weight(), self.bias)

    def compute_weight(self) -> Tensor:
        with torch.autocast(self.weight.device.type, enabled=False):
            return torch.addmm(self.weight, self.lora_up, self.lora_down)


def add_adapters(module: nn.Module, rank: int) -> None:
    """Adapts every linear layer in `module`. Its output is unchanged until they are trained."""
    for name, linear in list(module.named_modules()):
        if isinstance(linear, nn.Linear):
            module.set_submodule(name, LoraLinear(linear, rank))


def merge_adapters(module: nn.Module) -> None:
    """Replaces each adapted layer with a frozen plain one, so that adapters cost no time."""
    for name, adapted in list(module.named_modules()):
        if isinstance(adapted, LoraLinear):
            linear = nn.Linear(adapted.in_features, adapted.out_features, device="meta")
            linear.weight = nn.Parameter(adapted.compute_weight().detach(), requires_grad=False)
            linear.bias = adapted.bias
            module.set_submodule(name, linear)


def is_adapter(parameter_name: str) -> bool:
    return parameter_name.endswith((".lora_down", ".lora_up"))
