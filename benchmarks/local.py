"""The model, training and `ct2 colorize`. None of it needs Ray."""

import subprocess
import sys
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.case import Row, Setup, build_step_row, get_batch_sizes, run_cli
from ct2.hardware import get_default_device, tune_allocator

VIT_S = "vit_small_patch16_384.augreg_in21k_ft_in1k"


def _build_network(preset: str, dropout: float = 0.0, **overrides: object) -> Any:
    from ct2.color.prior import ColorPrior
    from ct2.networks.config import PRESETS, NetworkConfig
    from ct2.networks.ct2 import CT2

    tune_allocator()
    architecture, decoding = PRESETS[preset]
    architecture, prior = architecture.model_copy(update=overrides), ColorPrior.create_uniform()
    config = NetworkConfig(architecture=architecture, decoding=decoding, prior=prior)
    return CT2(config, dropout, dropout)


def _build_training_row(label: str, network: Any, photo_count: int, **values: Any) -> Row:
    from ct2.training.objectives import build_objectives
    from ct2.training.settings import TrainSettings
    from ct2.training.trainer import Trainer

    settings = TrainSettings(batch_size=photo_count, **values)
    objectives = build_objectives(network.config, settings)
    trainer = Trainer(network, objectives, settings, 99, get_default_device())
    side, rng = network.config.architecture.size, np.random.default_rng(0)
    rgb = rng.integers(0, 256, (photo_count, side, side, 3), np.uint8)
    positions = rng.random((photo_count, 512, 2), np.float32)
    batch = {"rgb": rgb, "gray": rgb[..., 1], "pixel_positions": positions}
    return build_step_row(label, photo_count, partial(trainer.train_step, batch))


def _build_inference_row(label: str, preset: str, photo_count: int, precision: Any) -> Row:
    from ct2.inference.pipeline import NetworkInput
    from ct2.inference.torch_predictor import TorchPredictor

    predictor = TorchPredictor.optimize(_build_network(preset), None, precision)
    side = predictor.info.default_size
    lightness = 100 * np.random.default_rng(0).random((photo_count, side, side), np.float32)
    label = label.format("bf16" if predictor.bf16 else "fp32")
    return Row(label, photo_count, partial(predictor.predict, list(map(NetworkInput, lightness))))


def benchmark_paper(setup: Setup) -> Iterator[Row]:
    for precision in ("auto", "fp32"):
        yield _build_inference_row("paper preset, one photo, {}", "paper", 1, precision)


def benchmark_paper_step(setup: Setup) -> Iterator[Row]:
    settings = {"optimizer": "sgd", "tune_blocks": "all", "class_weights": True, "clip": 0}
    for photo_count in get_batch_sizes():
        label = f"training step, paper preset with ViT-S, batch {photo_count}"
        network = _build_network("paper", 0.1, encoder=VIT_S)
        yield _build_training_row(label, network, photo_count, **settings)


def benchmark_fast(setup: Setup) -> Iterator[Row]:
    gpu, network = get_default_device().type == "cuda", _build_network("fast")
    yield _build_training_row("training step, fast preset", network, 256 if gpu else 16)
    yield _build_inference_row("fast network alone", "fast", 256 if gpu else 8, "auto")


def benchmark_api(setup: Setup) -> Iterator[Row]:
    from ct2 import Colorizer

    colorizer, small = Colorizer.load(), setup.write_resized_photos(8, 256, 256)
    yield Row("Colorizer, 256 px", 8, lambda: list(map(colorizer, small)))
    with_caption = partial(colorizer, caption="a man in a red shirt beside a blue car")
    yield Row("Colorizer with a caption, 256 px", 8, lambda: list(map(with_caption, small)))
    yield Row(
        "Colorizer, 12 megapixels",
        1,
        partial(colorizer, setup.write_resized_photos(1, 4000, 3000)[0]),
    )


def benchmark_files(setup: Setup) -> Iterator[Row]:
    run_ids = count()

    def build_row(label: str, photos: list[Path]) -> Row:
        def run() -> None:
            output_directory = setup.temp_directory / f"out-{next(run_ids)}"
            run_cli("colorize", photos[0].parent, "-o", output_directory, "--recolor")

        return Row(f"ct2 colorize with model loading, {label}", len(photos), run, 3)

    yield build_row("256 px", setup.write_resized_photos(300, 256, 256))
    yield build_row("12 megapixels", setup.write_resized_photos(32, 4000, 3000))


def benchmark_start(setup: Setup) -> Iterator[Row]:
    run_ids = count()

    def run_python(*arguments: object) -> None:
        subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)

    def colorize_photo() -> None:
        run_python(
            "-m",
            "ct2",
            "colorize",
            setup.photos[0],
            "-o",
            setup.temp_directory / f"{next(run_ids)}.jpg",
        )

    yield Row("ct2 --help", 1, partial(run_python, "-m", "ct2", "--help"))
    yield Row("importing torch and timm", 1, partial(run_python, "-c", "import torch, timm"))
    yield Row("one photo from a cold start", 1, colorize_photo)


def benchmark_pixels(setup: Setup) -> Iterator[Row]:
    import cv2
    import pyarrow as pa
    from skimage.color import rgb2lab

    from ct2.color.histogram import add_to_histogram, create_histogram
    from ct2.data.prepare import decode_jpeg, prepare_photo
    from ct2.data.sampler import Sampler
    from ct2.data.shards import Span
    from ct2.storage import parse_location

    tune_allocator()
    cv2.setNumThreads(1)
    prepared, rows = [prepare_photo(path.read_bytes(), 512) for path in setup.photos[:128]], []
    for index, photo in enumerate(prepared):
        (setup.temp_directory / str(index)).write_bytes(photo.jpeg)
        span = Span(str(index), 0, len(photo.jpeg), zlib.crc32(photo.jpeg))
        rows.append({"content": photo.content, **span._asdict()})
    table = pa.Table.from_pylist(rows)
    sampler = Sampler(parse_location(setup.temp_directory), table, 0, 16, 256, 512, 0.2, 0, None)
    yield Row(
        "training input, one core", len(rows), partial(sampler.load_batch, list(range(len(rows))))
    )

    def count_with_ct2() -> None:
        histogram = create_histogram()
        for photo in prepared:
            add_to_histogram(histogram, decode_jpeg(photo.jpeg))

    def count_with_skimage() -> None:
        for photo in prepared[:32]:
            lab = rgb2lab(decode_jpeg(photo.jpeg)).reshape(-1, 3)
            np.histogramdd(lab, (4, 220, 220), ((0, 100), (-110, 110), (-110, 110)))

    yield Row("histograms with decoding, one core", len(prepared), count_with_ct2)
    yield Row("peer: scikit-image and histogramdd", len(prepared[:32]), count_with_skimage)
