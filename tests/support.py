"""Test data, tiny models and helpers that the tests share."""

import io
import json
import tarfile
import time
from functools import cache
from itertools import starmap
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import skimage.data
import torch
from PIL import Image

from ct2.batch.job import Job
from ct2.batch.options import BatchOptions
from ct2.batch.selection import Selection
from ct2.color.lab import to_gray
from ct2.color.prior import ColorPrior
from ct2.color.tokens import BAND_COUNT, TOKEN_AB, TOKEN_COUNT
from ct2.inference.pipeline import NetworkInput, PredictorInfo
from ct2.inference.torch_predictor import TorchPredictor
from ct2.models.spec import ModelSpec
from ct2.models.weights import initialize_network, save_model
from ct2.networks.config import PRESETS
from ct2.storage import parse_location
from ct2.training.objectives import build_objectives
from ct2.training.settings import TrainSettings
from ct2.training.trainer import Trainer

ROOT = Path(__file__).parents[1]
TINY_VIT = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MARKUP_NAME = '<img src=x onerror="document.title=1">.jpg'
TINY_PREDICTOR_INFO = PredictorInfo(
    default_size=64, patch_size=16, batch_size=1, model_digest="0" * 16
)
TINY_RECIPE = f"""
model: {{encoder: {TINY_VIT}, encoder_depth: 1, pretrained: false, size: 64, width: 64, depth: 1}}
shard: {{photos_per_shard: 10}}
train: {{steps: 40, batch_size: 6, pixels: 64, lr: 0.01, checkpoint_every: 10, aging: 0, average: 0.5}}
evaluate: {{metrics: [psnr], size: 48, workers: 1}}
infer: {{workers: 1}}
"""


@cache
def _load_sample_photos():
    return [getattr(skimage.data, name)() for name in ("astronaut", "coffee", "chelsea")]


def create_photo(seed=0, width=96, height=72):
    """Returns a crop of a real photo, different for each `seed`."""
    rng = np.random.default_rng(seed)
    original = _load_sample_photos()[seed % 3]
    top, left = rng.integers(0, 100, 2)
    return Image.fromarray(original[top : top + 200, left : left + 280]).resize((width, height))


def create_scene(seed, side=64):
    """Returns blue sky over green ground, which a tiny model learns in a few steps."""
    rng = np.random.default_rng(seed)
    horizon = rng.integers(side // 4, 3 * side // 4)
    sky = (np.arange(side) < horizon)[:, None, None]
    pixels = np.where(sky, [140, 180, 240], [50, 100, 30]) + rng.normal(0, 6, (side, side, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_scenes(directory, seeds, mode="RGB"):
    directory.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        create_scene(seed).convert(mode).save(directory / f"scene.{seed}.jpg", quality=92)
    return directory


def encode_image(image, format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def read_files(directory):
    """Returns the content of every file under `directory` except receipts, by relative path."""
    paths = sorted(p for p in directory.rglob("*") if p.is_file() and p.parent.name != ".ct2")
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def get_modification_times(directory):
    return {path: path.lstat().st_mtime_ns for path in directory.rglob("*") if not path.is_dir()}


def to_arguments(flags):
    return [part for flag in flags.items() for part in flag]


def create_tar(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def create_random_prior(seed=0):
    rng = np.random.default_rng(seed)
    masks = rng.random((BAND_COUNT, TOKEN_COUNT)) < 0.5
    masks[:, np.abs(TOKEN_AB).sum(axis=1) == 0] = True
    return ColorPrior.from_probabilities(rng.random(TOKEN_COUNT) + 0.01, masks, 0.5)


def create_tiny_spec(preset="fast", **overrides):
    architecture, decoding = PRESETS[preset]
    dimensions = {"encoder": TINY_VIT, "encoder_depth": 2, "size": 64, "width": 64}
    dimensions |= (
        {"text_encoder": MINILM, "text_depth": 1, "caption_depth": 2} if "lcoder" in preset else {}
    )
    architecture = architecture.model_copy(update=dimensions | overrides)
    return ModelSpec(architecture=architecture, decoding=decoding, prior=create_random_prior())


def create_preset_spec(preset):
    architecture, decoding = PRESETS[preset]
    return ModelSpec(architecture=architecture, decoding=decoding, prior=create_random_prior())


def create_tiny_network(preset="fast", **overrides):
    network = initialize_network(create_tiny_spec(preset, **overrides), pretrained=False, seed=0)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for name, parameter in network.named_parameters():  # makes attention non-uniform
            if name.startswith(("transformer.", "language.")) and parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
        if network.language and network.language.occm:
            network.language.occm.bias.zero_()  # an untrained OCCM would mask every word
    return network.eval()


def write_tiny_model(directory, preset="fast"):
    network = create_tiny_network(preset)
    save_model(network, network.config, parse_location(directory))
    return directory


def predict_ab(network, lightness, captions=None):
    """Maps L* [B, 1, H, W] to ab [B, h, w, 2], as one fp32 batch."""
    predictor = TorchPredictor(network)
    predictor.info = predictor.info._replace(batch_size=len(lightness))
    pairs = zip(lightness[:, 0].numpy(), captions or [None] * len(lightness), strict=True)
    return torch.from_numpy(np.stack(predict_grids(predictor, starmap(NetworkInput, pairs))))


def predict_grids(predictor, inputs):
    return [prediction.ab for prediction in predictor.predict(list(inputs))]


def create_job(directory, options=None, info=TINY_PREDICTOR_INFO, photos_per_shard=None):
    """Returns a job that writes to `directory/out`, and also colorizes color photos."""
    options = (options or BatchOptions()).model_copy(update={"recolor": True})
    selection = Selection("0123456789abcdef", breadth=1000, walks_tree=True)
    return Job(parse_location(directory) / "out", selection, info, options, photos_per_shard)


def create_training_batch(step, preset="fast"):
    """Returns five photos, with captions if `preset` has a text encoder."""
    rgb = np.stack([create_photo(step * 5 + index, 64, 64) for index in range(5)])
    positions = np.random.default_rng(step).random((5, 32, 2), np.float32)
    batch = {"rgb": rgb, "gray": np.stack(list(map(to_gray, rgb))), "pixel_positions": positions}
    if "lcoder" not in preset:
        return batch
    pairs = np.zeros((5, 64, 64), np.uint8)
    pairs[:, 2, 1] = 1
    captions = np.array(["a red hat", "a blue car in a field"] * 2 + ["a green cup"], object)
    return batch | {"caption": captions, "pairs": pairs, "noun_indices": np.full((5, 32), 2)}


def create_trainer(preset="fast", cache=None, device="cpu", extra_objectives=None, **settings):
    settings = TrainSettings(**{"batch_size": 5, "precision": "fp32"} | settings)
    network = create_tiny_network(preset)
    if settings.dropout:
        tensors = network.state_dict()
        network = type(network)(network.config, settings.dropout, settings.drop_path)
        network.load_state_dict(tensors)
    objectives = build_objectives(network.config, settings) | (extra_objectives or {})
    return Trainer(network, objectives, settings, 6, torch.device(device), cache)


def compute_gradients(trainer, batch):
    """Returns the gradient of each trainable parameter of the network and the objectives."""
    trainer.compute_gradients(batch)
    return {name: p.grad for name, p in trainer.module.named_parameters() if p.requires_grad}


def flatten_tensors(tensors):
    return torch.cat([tensor.flatten().cpu() for tensor in tensors.values()])


def read_latest_record(workdir, stage):
    record = json.loads((workdir / stage / "latest.json").read_text())
    return record | {"directory": workdir / stage / record["fingerprint"]}


def read_stage_manifest(workdir, stage="shard"):
    return pq.read_table(
        read_latest_record(workdir, stage)["directory"] / "manifest.parquet"
    ).to_pandas()


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s"
        time.sleep(0.2)
    return value


def write_tiny_clip(directory):
    """Saves a CLIP model with random weights and a single-letter vocabulary."""
    import transformers

    letters = "abcdefghijklmnopqrstuvwxyz0123456789"
    tokens = [*letters, *(f"{c}</w>" for c in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer({token: i for i, token in enumerate(tokens)}, [])
    dimensions = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.CLIPConfig(
        text_config=dimensions | {"vocab_size": 74, "bos_token_id": 72, "eos_token_id": 73},
        vision_config=dimensions | {"num_attention_heads": 2},
    )
    transformers.CLIPModel(config).save_pretrained(directory)
    transformers.CLIPProcessor(transformers.CLIPImageProcessor(), tokenizer).save_pretrained(
        directory
    )
    return directory
