"""A fingerprint identifies a stage's output by its settings, its inputs and its algorithm."""

import hashlib
import json
from typing import Any

from ct2.config.recipe import drop_defaults

# A workdir of format 1 names its outputs by a hash of exactly these keys, defaults included.
_V1_SECTIONS = {
    "data": "train val val_share captions val_captions pairs",
    "shard": "max_side photos_per_shard min_colorfulness needs_color",
    "stats": "coverage uniform_share",
    "model": "preset encoder encoder_depth pretrained size width depth luminance_selection "
    "color_attention color_query text_encoder text_depth caption_depth decoupling evolution "
    "bidirection upsampler temperature saturation guidance emphasis",
    "train": "steps epochs batch_size seed precision optimizer lr final_lr power warmup momentum "
    "weight_decay clip average tune_blocks encoder_lr_scale base_lr_scale dropout drop_path pixels "
    "class_weights l1_weight occm_weight size min_area recolor splice focus aging views init",
    "evaluate": "metrics protocol size photos fid_weights clip precision",
    "promote": "name tolerance keep_colorfulness",
    "infer": "source dest model captions format output photos_per_shard saturation size compare",
}
_V1_KEYS = {f"{section}.{name}" for section, text in _V1_SECTIONS.items() for name in text.split()}


def hash_values(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def compute_fingerprint(
    workdir_version: int, algorithm_version: int, settings: dict[str, Any], *inputs: Any
) -> str:
    """Hashes only the non-default settings, so adding a key invalidates nothing.

    A workdir of format 1 keeps its fingerprints for all work that format 1 can describe.
    """
    changed = drop_defaults(settings)
    if workdir_version == algorithm_version == 1 and changed.keys() <= _V1_KEYS:
        return hash_values({key: settings[key] for key in settings.keys() & _V1_KEYS}, *inputs)
    return hash_values(algorithm_version, changed, *inputs)
