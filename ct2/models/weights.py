"""Builds a network, loads it strictly from a model directory, and saves it to one."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ct2.errors import CT2Error, UsageError
from ct2.models import hub
from ct2.models.directory import ModelDirectory
from ct2.models.pretrained import list_hub_files, load_image_encoder, load_text_encoder
from ct2.models.spec import ModelSpec
from ct2.models.tensor_files import deserialize_tensors, serialize_tensors
from ct2.networks.config import NetworkConfig
from ct2.networks.ct2 import CT2
from ct2.networks.lcoder import LCoDer
from ct2.networks.network import Network
from ct2.storage import Location


def initialize_network(config: NetworkConfig, pretrained: bool, seed: int) -> Network:
    """`pretrained` applies to the image encoder. A text encoder always has the hub's weights."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = _construct_network(config)
    image_file, *text_files = list_hub_files(network)
    tensors = load_text_encoder(network, [hub.download_file(*file) for file in text_files])
    if pretrained:
        tensors |= load_image_encoder(network, hub.download_file(*image_file))
    network.load_state_dict(tensors, strict=False)
    return network


def load_network(model: ModelDirectory, dropout: float = 0.0, drop_path: float = 0.0) -> Network:
    tensors = deserialize_tensors(model.read_weights())
    with _SkipRandomInit():
        network = _construct_network(model.spec, dropout, drop_path)
    if model.spec.from_hub:
        image_path, *text_paths = map(hub.download_pinned_file, model.spec.from_hub)
        tensors |= load_image_encoder(network, image_path) | load_text_encoder(network, text_paths)
    return _load_strictly(network, tensors, str(model.location))


def build_network(config: NetworkConfig, tensors: dict[str, Tensor], origin: str) -> Network:
    """`origin` names the source of `tensors` in error messages."""
    with _SkipRandomInit():
        return _load_strictly(_construct_network(config), tensors, origin)


def save_model(
    network: Network, spec: ModelSpec, location: Location, small: bool = False
) -> ModelDirectory:
    """With `small`, stores the trained tensors in float16, and references the hub's files."""
    tensors, files = network.state_dict(), list_hub_files(network) if small else []
    if small:
        image_path, *text_paths = (hub.download_file(*file) for file in files)
        frozen = load_image_encoder(network, image_path) | load_text_encoder(network, text_paths)
        for name, tensor in frozen.items():
            if not torch.allclose(tensors.pop(name), tensor, atol=1e-6):
                raise UsageError("this model's encoder was trained, so --small cannot omit it")
        tensors = {name: t.half() if t.is_floating_point() else t for name, t in tensors.items()}
    spec = spec.model_copy(update={"from_hub": tuple(hub.pin_file(*file) for file in files)})
    return ModelDirectory.write(location, spec, serialize_tensors(tensors))


def _load_strictly(network: Network, tensors: dict[str, Tensor], origin: str) -> Network:
    expected = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
    actual = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    for name in sorted(expected.keys() | actual.keys()):
        if expected.get(name) != actual.get(name):
            raise CT2Error(
                f"{origin} does not match its architecture: {name} is "
                f"{actual.get(name, 'missing')}, expected {expected.get(name, 'no such tensor')}"
            )
    network.load_state_dict(tensors)
    return network.eval()


def _construct_network(config: NetworkConfig, dropout: float = 0, drop_path: float = 0) -> Network:
    return (LCoDer if config.architecture.head == "lcoder" else CT2)(config, dropout, drop_path)


class _SkipRandomInit(TorchFunctionMode):
    """Skips the random initialization of weights, which takes longer than loading them."""

    _SKIPPED = frozenset({"uniform_", "normal_", "erfinv_", "trunc_normal_", "kaiming_uniform_"})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in self._SKIPPED:
            # Zeros, because a truncated normal resamples until every value is in range.
            return (args[0] if args else kwargs["tensor"]).detach().zero_()
        return func(*args, **(kwargs or {}))
