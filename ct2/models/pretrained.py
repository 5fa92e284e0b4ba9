"""Maps the hub's files of the pretrained encoders to a network's tensors."""

import json
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from timm.layers import resample_abs_pos_embed
from torch import Tensor

from ct2.errors import CT2Error
from ct2.models.directory import WEIGHTS_FILE
from ct2.networks.lora import is_adapter
from ct2.networks.network import Network

_BERT_LAYER_NAMES = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "proj": "attention.output.dense",
    "norm1": "attention.output.LayerNorm",
    "fc1": "intermediate.dense",
    "fc2": "output.dense",
    "norm2": "output.LayerNorm",
}


def list_hub_files(network: Network) -> list[tuple[str, str]]:
    """Returns repositories and file names: the image encoder's, then any text encoder's."""
    architecture, vit = network.config.architecture, network.encoder.vit
    files = [(vit.pretrained_cfg.get("hf_hub_id") or f"timm/{architecture.encoder}", WEIGHTS_FILE)]
    if repository := architecture.text_encoder:
        files += [(repository, WEIGHTS_FILE), (repository, "tokenizer.json")]
    return files


def load_image_encoder(network: Network, path: Path) -> dict[str, Tensor]:
    """Reads a timm checkpoint, and resizes its position embeddings to the network's grid."""
    vit, checkpoint = network.encoder.vit, safetensors.torch.load_file(path)
    names = {name for name in vit.state_dict() if not is_adapter(name)}
    if missing := names - checkpoint.keys():
        raise CT2Error(f"the encoder's weights in {path} lack {min(missing)}")
    tensors = {name: checkpoint[name].float() for name in names}
    tensors["pos_embed"] = resample_abs_pos_embed(
        tensors["pos_embed"],
        list(vit.patch_embed.grid_size),
        num_prefix_tokens=0 if vit.no_embed_class else vit.num_prefix_tokens,
    )
    return {f"encoder.vit.{name}": tensor for name, tensor in tensors.items()}


def load_text_encoder(network: Network, paths: Sequence[Path]) -> dict[str, Tensor]:
    """Reads BERT's weights and tokenizer. Returns nothing if the network has no text encoder."""
    if network.language is None:
        return {}
    encoder, (weights_path, tokenizer_path) = network.language.text, paths
    bert = {
        name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias"): tensor
        for name, tensor in safetensors.torch.load_file(weights_path).items()
    }
    token_ids = json.loads(tokenizer_path.read_bytes())["model"]["vocab"]
    tokens = [token.encode() for token in sorted(token_ids, key=token_ids.get)]
    vocabulary = np.array(tokens, f"S{encoder.vocabulary.shape[1]}").view(np.uint8)
    tensors = {
        "vocabulary": torch.from_numpy(vocabulary.reshape(len(tokens), -1)),
        "token_embedding.weight": bert["embeddings.word_embeddings.weight"],
        "positions.weight": bert["embeddings.position_embeddings.weight"]
        + bert["embeddings.token_type_embeddings.weight"][0],
    }
    for kind in ("weight", "bias"):
        tensors[f"norm.{kind}"] = bert[f"embeddings.LayerNorm.{kind}"]
        for index, name in product(range(len(encoder.layers)), _BERT_LAYER_NAMES):
            source = f"encoder.layer.{index}.{_BERT_LAYER_NAMES[name]}.{kind}"
            tensors[f"layers.{index}.{name}.{kind}"] = bert[source]
    return {f"language.text.{name}": tensor for name, tensor in tensors.items()}
