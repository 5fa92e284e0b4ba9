"""The torch runtime: runs a network on batches of arrays."""

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from ct2.captions.pairs import build_negative_caption
from ct2.captions.words import DEFAULT_CAPTION
from ct2.errors import CT2Error
from ct2.hardware import Precision, get_default_device, should_use_bf16
from ct2.inference.kernels import (
    compile_encoder,
    disable_tf32,
    prepack_weights,
    select_attention_kernels,
)
from ct2.inference.pipeline import NetworkInput, Prediction, PredictorInfo
from ct2.models.spec import ModelSpec
from ct2.networks.network import Network
from ct2.networks.text_encoder import TokenBatch

# A CPU gains little from batching, and without it a result does not depend on the other photos.
_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 1, 64
_CPU_CHUNK_PIXELS, _GPU_CHUNK_PIXELS = 1024, 1 << 20  # on a CPU, their logits fit in the cache


def stack_on_device(rows: np.ndarray | Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Stacks `rows`. The copy to a GPU uses pinned memory, so it does not block the host."""
    dtype = getattr(torch, rows[0].dtype.name)
    staged = torch.empty((len(rows), *rows[0].shape), dtype=dtype, pin_memory=device.type == "cuda")
    np.stack(list(rows), out=staged.numpy())
    return staged.to(device, non_blocking=True)


def get_predictor_info(network: Network, gpu: bool) -> PredictorInfo:
    config, batch_size = network.config, _GPU_BATCH_SIZE if gpu else _CPU_BATCH_SIZE
    info = PredictorInfo(config.architecture.size, network.encoder.patch_size, batch_size, "")
    if not isinstance(config, ModelSpec):  # unsaved, during training
        return info
    return info._replace(model_digest=config.digest, earlier_digests=config.earlier_digests)


class TorchPredictor:
    """Holds no state between calls, so several threads may share one."""

    def __init__(self, network: Network, bf16: bool = False) -> None:
        self.network, self.bf16, self.device = network, bf16, next(network.parameters()).device
        self.info = get_predictor_info(network, gpu=self.device.type != "cpu")
        self._tokenizer = None
        if network.language:
            from ct2.captions.tokenizer import CaptionTokenizer

            self._tokenizer = CaptionTokenizer(network.language.text.vocabulary.cpu().numpy())

    @classmethod
    def optimize(
        cls, network: Network, device: str | torch.device | None, precision: Precision
    ) -> TorchPredictor:
        """Converts `network` in place for inference. It cannot be trained or saved afterwards."""
        device = get_default_device() if device is None else torch.device(device)
        bf16 = should_use_bf16(device, precision)
        network.to(device, memory_format=torch.channels_last).requires_grad_(False).eval()  # type: ignore[call-overload]
        prepack_weights(network, bf16)
        select_attention_kernels(network, device, bf16)
        disable_tf32(device, bf16)
        return cls(network, bf16)

    def compile_network(self) -> None:
        """Compiles the encoder for all shapes, which takes seconds. On failure, it stays eager."""
        compile_encoder(self.network.encoder, dynamic=True)
        lightness = np.zeros((self.info.default_size,) * 2, np.float32)
        try:
            self._predict_batch([NetworkInput(lightness)] * 2)  # torch specializes on a size of 1
        except Exception as error:  # such as a missing C compiler
            torch.compiler.set_stance("force_eager")
            warnings.warn(f"torch.compile failed, so inference is slower: {error}", stacklevel=2)

    def predict(self, inputs: Sequence[NetworkInput]) -> list[Prediction]:
        """Inputs of one shape run as a batch."""
        buckets, results = defaultdict(list), dict[int, Prediction]()
        for index, item in enumerate(inputs):
            buckets[item.lightness.shape].append(index)
        for bucket in buckets.values():
            for indices in batched(bucket, self.info.batch_size, strict=False):
                predictions = self._predict_batch([inputs[index] for index in indices])
                results.update(zip(indices, predictions, strict=True))
        return [results[index] for index in range(len(inputs))]

    def compute_caption_attention(self, item: NetworkInput) -> tuple[np.ndarray, np.ndarray]:
        """Returns each layer's patch-to-object logits [rows, columns, W] and its OCCM [W, W]."""
        network, row_count = self.network, len(item.lightness) // self.info.patch_size
        with torch.no_grad(), self.enter_autocast():
            features = network.encode_image(stack_on_device([item.lightness[None]], self.device))
            tokens = self.tokenize_captions([item.caption or DEFAULT_CAPTION])
            _, attention = network.embed_patches(features, row_count, tokens, with_maps=True)
        maps, occms = (attention.maps, attention.occms) if attention else ([], [])
        return (
            np.array([logits[0].unflatten(0, (row_count, -1)).cpu().numpy() for logits in maps]),
            np.array([logits[0].sigmoid().cpu().numpy() for logits in occms]),
        )

    def tokenize_captions(self, captions: Sequence[str]) -> TokenBatch | None:
        if self._tokenizer is None:
            return None
        ids, pooling = self._tokenizer.tokenize(captions)
        return TokenBatch(stack_on_device(ids, self.device), stack_on_device(pooling, self.device))

    def enter_autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.bf16)

    def _predict_batch(self, batch: list[NetworkInput]) -> list[Prediction]:
        """Halves a batch that exceeds the GPU's memory."""
        with contextlib.suppress(torch.OutOfMemoryError), torch.no_grad(), self.enter_autocast():
            return self._run_network(batch)
        if len(batch) == 1:
            raise CT2Error("the GPU is out of memory; reduce the `size` option")
        middle = len(batch) // 2
        return self._predict_batch(batch[:middle]) + self._predict_batch(batch[middle:])

    def _run_network(self, batch: list[NetworkInput]) -> list[Prediction]:
        network, config = self.network, self.network.config
        lightness = stack_on_device([item.lightness[None] for item in batch], self.device)
        captions = [item.caption or DEFAULT_CAPTION for item in batch]
        features = network.encode_image(lightness)
        logits = self._iter_logits(features, lightness, captions)
        if network.language and config.decoding.guidance and config.architecture.head != "lcoder":
            # Guidance extrapolates away from the logits of the caption with its hues exchanged.
            negatives = list(map(build_negative_caption, captions))
            if negatives != captions:
                pairs = zip(logits, self._iter_logits(features, lightness, negatives), strict=True)
                logits = (chunk.lerp(other, -config.decoding.guidance) for chunk, other in pairs)
        ab = torch.cat(list(map(network.decode_ab, logits)), dim=1)
        grids = ab.unflatten(1, network.get_output_size(lightness)).cpu().numpy()
        if not (detector := config.group_detector):
            return list(map(Prediction, grids))
        is_group = detector.classify_features(features.float().mean(dim=1).cpu().numpy())
        return list(map(Prediction, grids, is_group.tolist(), strict=True))

    def _iter_logits(
        self, features: Tensor, lightness: Tensor, texts: list[str]
    ) -> Iterator[Tensor]:
        """Yields the logits of consecutive chunks of pixels."""
        tokens = self.tokenize_captions(texts)
        embedded = self.network.embed_pixels(features, lightness, tokens, None)
        pixel_count = _CPU_CHUNK_PIXELS if lightness.is_cpu else _GPU_CHUNK_PIXELS
        step = max(1, pixel_count // len(lightness))
        chunks = zip(embedded.pixels.split(step, 1), embedded.bands.split(step, 1), strict=True)
        for pixels, bands in chunks:
            yield self.network.compute_logits(embedded._replace(pixels=pixels, bands=bands))
