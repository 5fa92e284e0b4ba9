"""Reads a checkpoint of the CT² authors' release. It runs no code from the files."""

import io
import re

import numpy as np
from torch import Tensor

from ct2.color.prior import ColorPrior
from ct2.color.tokens import BAND_COUNT, TOKEN_COUNT
from ct2.errors import CT2Error, UsageError
from ct2.models.spec import ModelSpec
from ct2.models.tensor_files import load_torch_file
from ct2.models.weights import build_network
from ct2.networks.config import PRESETS
from ct2.networks.network import Network
from ct2.storage import Location, hash_file

_UNUSED = ("decoder.per_block.", "encoder.head.")  # an alias of the blocks, and a classifier
_VIT_SIZES = {192: "tiny", 384: "small", 768: "base", 1024: "large"}
_PREFIXES = {
    "encoder.": "encoder.vit.",
    "decoder.cls_emb": "color_encoder.tokens",
    "decoder.pos_color.proj.0.": "color_encoder.position.",
    "decoder.proj_dec.": "transformer.project.",
    "decoder.pos_patch.proj.0.": "transformer.position.",
    "decoder.blocks.0.": "transformer.blocks.",
    "decoder.conv_layers.0.": "transformer.patch_out.",
    "decoder.color_linear.0.": "transformer.color_out.",
    "decoder.decoder_norm.": "transformer.norm.",
    "decoder.proj_patch": "query.pixel_map.weight",
    "decoder.proj_classes": "query.color_map.weight",
    "decoder.mask_norm.": "query.calibrate.",
}
_UPSAMPLER = re.compile(r"decoder\.upsampler(_l1)?\.(\d+)\.(?:(\d)\.)?(\w+)")


def read_authors_checkpoint(checkpoint: Location, priors: Location) -> tuple[Network, ModelSpec]:
    prior, state = _read_prior(priors), _read_state_dict(checkpoint)
    tensors = dict(_convert_tensor(k, t) for k, t in state.items() if not k.startswith(_UNUSED))
    positions = tensors.get("encoder.vit.pos_embed")
    if positions is None or positions.shape[2] not in _VIT_SIZES:
        raise CT2Error(f"{checkpoint} is not a CT² checkpoint: it has no ViT encoder")
    architecture, decoding = PRESETS["paper"]
    changes = {
        "encoder": f"vit_{_VIT_SIZES[positions.shape[2]]}_patch16_384.augreg_in21k_ft_in1k",
        "size": 16 * round((positions.shape[1] - 1) ** 0.5),
    }
    architecture = architecture.model_copy(update=changes)
    origin = {"imported": "CT², Weng et al. 2022, CC BY-NC 4.0", "sha256": hash_file(checkpoint)}
    spec = ModelSpec(architecture=architecture, decoding=decoding, prior=prior, provenance=origin)
    return build_network(spec, tensors, str(checkpoint)), spec


def _convert_tensor(name: str, tensor: Tensor) -> tuple[str, Tensor]:
    if match := _UPSAMPLER.fullmatch(name):
        regression, index, inner, kind = match.groups()
        # The release nests a block's first three layers, so a block has three entries, not five.
        block, position = divmod(int(index), 3)
        layer = 5 * block + (int(inner or 0) if position == 0 else position + 2)
        return f"{'regression' if regression else 'upsampler'}.layers.{layer}.{kind}", tensor
    for source, target in _PREFIXES.items():
        if name.startswith(source):
            return target + name.removeprefix(source), tensor.T if "_map." in target else tensor
    return name, tensor


def _read_state_dict(checkpoint: Location) -> dict[str, Tensor]:
    if not checkpoint.get_info():
        raise UsageError(f"{checkpoint} does not exist")
    saved = load_torch_file(checkpoint)
    if not isinstance(saved, dict):
        raise CT2Error(f"{checkpoint} is not a CT² checkpoint: it holds no state dict")
    return {name.removeprefix("module."): t for name, t in saved.get("model", saved).items()}


def _read_prior(directory: Location) -> ColorPrior:
    paths = {info.path.rpartition("/")[2]: info.path for info in sorted(directory.list_files())}
    arrays = []
    for name in ("q-prior.npy", *(f"L{band + 1}-all.npy" for band in range(BAND_COUNT))):
        if name not in paths:
            raise UsageError(f"--priors {directory} holds no {name}")
        path = directory / paths[name]
        try:
            array = np.load(io.BytesIO(path.read()), allow_pickle=False)
            arrays.append(array.astype(np.float64).reshape(TOKEN_COUNT))
        except ValueError, EOFError:
            raise CT2Error(f"{path} is not an array of {TOKEN_COUNT} numbers") from None
    return ColorPrior.from_probabilities(arrays[0], np.stack(arrays[1:]) != 0, 0.5)
