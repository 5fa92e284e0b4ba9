"""One optimizer step, and the state that resuming needs."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ct2.hardware import should_use_bf16
from ct2.inference.kernels import (
    compile_encoder,
    disable_tf32,
    prepack_weights,
    select_attention_kernels,
)
from ct2.networks.color_transformer import ColorBlock
from ct2.networks.network import Network
from ct2.training.forward_pass import Batch, ForwardPass
from ct2.training.objective import Objective
from ct2.training.optimizers import build_optimizers
from ct2.training.settings import TrainSettings


class Trainer:
    """Uses DDP if a process group exists. A step never synchronizes with the device."""

    def __init__(
        self,
        network: Network,
        objectives: dict[str, Objective],
        settings: TrainSettings,
        total_steps: int,
        device: torch.device,
        cache_directory: Path | None = None,
    ) -> None:
        self.network, self.settings, self.total_steps, self.step = network, settings, total_steps, 0
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.world_size = dist.get_world_size() if dist.is_initialized() else 1
        self.device, self.bf16 = device, should_use_bf16(device, settings.precision)
        _freeze_parameters(network, settings)
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        # A GPU computes features faster than a disk delivers them.
        uses_cache = settings.views and not settings.tunes_encoder and device.type == "cpu"
        cache = cache_directory if uses_cache else None
        self.module = ForwardPass(network, objectives, self.bf16, cache).to(device).train()
        self._is_compiled = settings.compile and device.type == "cuda"
        _optimize_network(network, settings, self.bf16, self._is_compiled)
        self.parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self.optimizers = build_optimizers(self.parameters, settings, self.bf16)
        self.objective_optimizers = [o for v in objectives.values() for o in v.build_optimizers()]
        self.loss_weights = {k: w for each in objectives.values() for k, w in each.weights.items()}
        averaged = self.parameters if settings.average else {}
        self.average = {name: parameter.detach().clone() for name, parameter in averaged.items()}
        self.gradient_norm = torch.zeros((), device=device)  # of the last step, before clipping
        self.ddp = None
        if self.world_size > 1:
            self.ddp = nn.parallel.DistributedDataParallel(
                self.module,
                find_unused_parameters=not network.config.architecture.color_query,
                gradient_as_bucket_view=True,
            )

    def train_step(self, batch: Batch) -> Tensor:
        """Returns this worker's part of each loss, in the order of `loss_weights`."""
        losses, parameters = self.compute_gradients(batch), list(self.parameters.values())
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        self.gradient_norm = nn.utils.get_total_norm(gradients, foreach=True)
        if self.settings.clip:
            nn.utils.clip_grads_with_norm_(parameters, self.settings.clip, self.gradient_norm, True)
        learning_rate = self.settings.get_learning_rate(self.step, self.total_steps)
        for group in (group for optimizer in self.optimizers for group in optimizer.param_groups):
            group["lr"] = learning_rate * group["lr_scale"]
        for optimizer in self.optimizers + self.objective_optimizers:
            optimizer.step()
            optimizer.zero_grad()
        self.step += 1
        if self.average:
            decay = min(self.settings.average, self.step / (self.step + 9))
            with torch.no_grad():
                torch._foreach_lerp_(list(self.average.values()), parameters, 1 - decay)  # type: ignore[arg-type]
        return losses

    def compute_gradients(self, batch: Batch) -> Tensor:
        """Backpropagates the mean loss of the global batch, however it is split."""
        torch.manual_seed(hash((self.settings.seed, self.step, self.rank)))  # for resuming dropout
        count = min(self.settings.accumulate, len(batch["gray"]))
        splits = {key: np.array_split(values, count) for key, values in batch.items()}
        total = torch.zeros(len(self.loss_weights), device=self.device)
        for index in range(count):
            micro_batch = {key: values[index] for key, values in splits.items()}
            fraction = len(micro_batch["gray"]) / self.settings.batch_size
            with self.ddp.no_sync() if self.ddp and index < count - 1 else nullcontext():
                losses = (self.ddp or self.module)(micro_batch)
                loss: Any = sum(weight * losses[name] for name, weight in self.loss_weights.items())
                (loss * (fraction * self.world_size)).backward()  # DDP divides by world_size
            total += fraction * torch.stack([losses[name].detach() for name in self.loss_weights])
        return total

    def has_finite_parameters(self) -> bool:
        parameters = (p for p in self.module.parameters() if p.requires_grad)
        return bool(torch.stack([p.isfinite().all() for p in parameters]).all())

    @contextmanager
    def use_averaged_weights(self) -> Iterator[None]:
        """Puts the network in the state that is exported: averaged, and in evaluation mode."""
        self._swap_average()
        self.network.eval()
        try:
            # Compiling for this mode would take longer than the few photos that use it.
            with torch.compiler.set_stance("force_eager") if self._is_compiled else nullcontext():
                yield
        finally:
            self._swap_average()
            self.network.train()

    def state_dict(self) -> dict[str, Tensor]:
        """Omits the frozen weights, which are in the initial model's directory."""
        state = {f"model/{k}": t for k, t in _get_mutable_state(self.network).items()}
        state |= {f"average/{name}": tensor for name, tensor in self.average.items()}
        state |= _get_mutable_state(self.module.objectives, "objectives.")
        for name, (_, moments) in self._get_optimizer_states().items():
            state |= {f"optimizer/{name}/{key}": tensor for key, tensor in moments.items()}
        return state | {"step": torch.tensor(self.step)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])
        self.step, optimizer_states = int(state["step"]), self._get_optimizer_states()
        for name, tensor in state.items():
            if name.startswith("optimizer/"):
                _, parameter_name, key = name.split("/")
                parameter, moments = optimizer_states[parameter_name]
                # Fused optimizers need their state in the parameter's memory layout.
                template = parameter if tensor.ndim else tensor
                moments[key] = torch.empty_like(template, device=self.device).copy_(tensor)

    def _get_optimizer_states(self) -> dict[str, tuple[Tensor, dict[str, Tensor]]]:
        names = {p: name.removeprefix("network.") for name, p in self.module.named_parameters()}
        return {
            names[parameter]: (parameter, optimizer.state[parameter])
            for optimizer in self.optimizers + self.objective_optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        }

    def _swap_average(self) -> None:
        for name, average in self.average.items():
            self.parameters[name].data, self.average[name] = average, self.parameters[name].data


def _get_mutable_state(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    frozen = {prefix + name for name, p in module.named_parameters() if not p.requires_grad}
    return {name: t for name, t in module.state_dict(prefix=prefix).items() if name not in frozen}


def _freeze_parameters(network: Network, settings: TrainSettings) -> None:
    counts = settings.tune_blocks, settings.lora_blocks
    network.encoder.set_trainable_blocks(*(None if count == "all" else count for count in counts))
    if network.language and not settings.base_lr_scale:
        for name, parameter in network.named_parameters():
            parameter.requires_grad &= name.startswith(("encoder.", "language."))


def _optimize_network(network: Network, settings: TrainSettings, bf16: bool, compile: bool) -> None:
    device = next(network.parameters()).device
    if not settings.tunes_encoder:
        prepack_weights(network.encoder, bf16)
    if network.language:
        prepack_weights(network.language.text, bf16)
    select_attention_kernels(network, device, bf16)
    disable_tf32(device, bf16)
    if compile:
        compile_encoder(network.encoder)
    if settings.tune_blocks == "all" and device.type == "cpu":
        # Activation checkpointing on the transformer blocks reduces peak memory at little cost.
        for module in network.modules():
            if isinstance(module, Block | ColorBlock):
                module.forward = partial(checkpoint, module.forward, use_reentrant=False)  # type: ignore[method-assign]
