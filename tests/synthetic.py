"""Writes a model directory of format 1 with synthetic weights, without importing ct2.

Each tensor is seeded by its stored name, so the result does not depend on how ct2 builds or
initializes a network.
"""

import hashlib
import json
import math
import zlib

import numpy as np
import safetensors.numpy
from huggingface_hub import hf_hub_download


def write_synthetic_model(description_path, output_directory):
    """`description_path` is a JSON file with the model's `spec` and its tensors' `shapes`."""
    description = json.loads(description_path.read_text())
    spec = description["spec"]
    tensors = {
        name: _read_vocabulary(spec["architecture"]["text_encoder"], shape)
        if name.endswith("vocabulary")
        else _generate_tensor(name, shape)
        for name, shape in description["shapes"].items()
    }
    weights = safetensors.numpy.save(tensors)
    spec["weights_sha256"] = hashlib.sha256(weights).hexdigest()
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "model.safetensors").write_bytes(weights)
    (output_directory / "model.json").write_text(json.dumps(spec))
    return output_directory


def _generate_tensor(name, shape):
    if name.endswith("num_batches_tracked"):
        return np.zeros(shape, np.int64)
    # NumPy guarantees that the stream of RandomState never changes.
    values = np.random.RandomState(zlib.crc32(name.encode())).randint(-3, 4, shape) / 2
    if len(shape) > 1:
        values /= math.sqrt(math.prod(shape[1:]))
    else:
        values = values / 100 + name.endswith(("weight", "running_var", "log_scale"))
    return values.astype(np.float32)


def _read_vocabulary(repository, shape):
    with open(hf_hub_download(repository, "tokenizer.json"), "rb") as file:
        token_ids = json.load(file)["model"]["vocab"]
    tokens = [token.encode() for token in sorted(token_ids, key=token_ids.get)]
    return np.array(tokens, f"S{shape[1]}").view(np.uint8).reshape(shape)
