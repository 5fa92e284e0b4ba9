"""The model that a training run starts from. Building its spec imports no torch."""

from typing import TYPE_CHECKING

from ct2.color.prior import ColorPrior
from ct2.errors import UsageError
from ct2.models.directory import SPEC_FILE, ModelDirectory
from ct2.models.spec import ModelSpec
from ct2.networks.config import PRESETS, Architecture, Decoding
from ct2.storage import Location
from ct2.training.settings import TrainSettings

if TYPE_CHECKING:
    from torch import Tensor

_VGG_FILE = "vgg.safetensors"
_PRESET_FIELDS = ("head", "shared_colors")  # these have no recipe key
_CAPTION_FIELDS = (
    "text_encoder", "text_depth", "caption_depth", "decoupling", "evolution", "bidirection"
)  # fmt: skip


def build_initial_spec(keys: dict, prior: ColorPrior, base: ModelSpec | None) -> ModelSpec:
    """Applies the `model.` keys that are set to a preset or to `base`, whose masks only widen."""
    architecture, decoding = PRESETS[keys.get("preset", "fast")]
    requested = {key: value for key, value in keys.items() if key in Architecture.model_fields}
    if base:
        preset, architecture, decoding = architecture, base.architecture, base.decoding
        prior = prior.merge_masks(base.prior)
        if preset.text_encoder and not architecture.text_encoder:
            added = {key: requested.get(key, getattr(preset, key)) for key in _CAPTION_FIELDS}
            architecture = architecture.model_copy(update=added)
        if not architecture.lora_rank:
            architecture = architecture.model_copy(update={"lora_rank": keys.get("lora_rank")})
        if "preset" in keys:
            requested |= {key: getattr(preset, key) for key in _PRESET_FIELDS}
        for key, value in requested.items():
            if getattr(architecture, key) != value:
                key = "preset" if key in _PRESET_FIELDS else key
                raise UsageError(
                    f"model.{key} is {keys[key]}, but the model that training starts from differs. "
                    "To train from scratch, use `ct2 run` with --train.init none"
                )
    decoding = decoding.model_copy(update={k: keys[k] for k in Decoding.model_fields if k in keys})
    architecture = architecture.model_copy(update=requested)
    detector = base.group_detector if base else None
    return ModelSpec(
        architecture=architecture, decoding=decoding, prior=prior, group_detector=detector
    )


def write_initial_model(
    location: Location,
    spec: ModelSpec,
    base: ModelDirectory | None,
    pretrained: bool,
    settings: TrainSettings,
) -> ModelDirectory:
    """Workers load this directory, so they need neither the model hub nor the registry."""
    from ct2.metrics.extractors import load_vgg_weights
    from ct2.models.tensor_files import serialize_tensors
    from ct2.models.weights import build_network, initialize_network, load_network, save_model

    if (location / SPEC_FILE).get_info():
        return ModelDirectory.open(location)
    if settings.lora_blocks and not spec.architecture.lora_rank:
        raise UsageError("train.lora_blocks needs a model with adapters; set model.lora_rank")
    if base:
        tensors = load_network(base).state_dict()
        if spec.architecture != base.spec.architecture:  # the caption modules or adapters are new
            tensors = initialize_network(spec, False, settings.seed).state_dict() | tensors
        network = build_network(spec, tensors, base.label)
    else:
        network = initialize_network(spec, pretrained, settings.seed)
    if (settings.size or 0) % (patch_size := network.encoder.patch_size):
        raise UsageError(f"train.size must be a multiple of {patch_size}, not {settings.size}")
    if settings.needs_vgg:
        (location / _VGG_FILE).write(serialize_tensors(load_vgg_weights()))
    return save_model(network, spec, location)


def read_vgg_weights(initial: ModelDirectory, settings: TrainSettings) -> dict[str, Tensor] | None:
    from ct2.models.tensor_files import deserialize_tensors

    path = initial.location / _VGG_FILE
    return deserialize_tensors(path.read()) if settings.needs_vgg else None
