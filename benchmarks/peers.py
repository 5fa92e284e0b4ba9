"""Times other colorizers from their own checkouts, with random weights. It needs einops."""

import importlib
import inspect
import sys
import types
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.case import Row, Setup, build_step_row, get_batch_sizes


def _import_from_checkout(checkout: Path, name: str) -> Any:
    sys.path.insert(0, str(checkout))
    return importlib.import_module(name)


def _build_authors_model(checkout: Path, width: int, layers: int) -> Any:
    """The CT² release's network, with the defaults of its training script."""
    from ct2.hardware import get_default_device

    utils = _import_from_checkout(checkout, "segm.model.utils")
    for helper in (utils.SoftEncodeAB, utils.AnnealedMeanDecodeQ):  # their default is "cuda"
        helper.__init__.__defaults__ = (*helper.__init__.__defaults__[:-1], get_default_device())
    vit, decoder, segmenter = (
        _import_from_checkout(checkout, f"segm.model.{n}") for n in ("vit", "decoder", "segmenter")
    )
    shared = {"patch_size": 16, "d_model": width, "d_ff": 4 * width, "n_heads": width // 64}
    encoder = vit.VisionTransformer(
        (256, 256), n_layers=layers, n_cls=1000, dropout=0.0, drop_path_rate=0.1, **shared
    )
    options: dict[str, Any] = dict.fromkeys(
        inspect.signature(decoder.MaskTransformer).parameters, False
    )
    options |= dict.fromkeys(("add_l1_loss", "color_position", "add_conv", "l1_conv"), True)
    options |= {"n_cls": 313, "d_encoder": width, "n_layers": 2, "n_blocks": 1, "crop_size": 256}
    head = decoder.MaskTransformer(**options | shared | {"dropout": 0.1, "drop_path_rate": 0.0})
    return segmenter.Segmenter(encoder, head, 313, False, "vit", False).to(get_default_device())


def _create_authors_batch(photos: int) -> list[Any]:
    import torch

    from ct2.hardware import get_default_device

    lightness, ab = 100 * torch.rand(photos, 1, 256, 256), 20 * torch.randn(photos, 2, 256, 256)
    return [t.to(get_default_device()) for t in (lightness, ab, torch.ones(photos, 256 * 256, 313))]


def benchmark_authors(setup: Setup) -> Iterator[Row]:
    import torch

    if setup.authors:
        model, batch = (
            _build_authors_model(setup.authors, 1024, 24).eval(),
            _create_authors_batch(1),
        )
        torch.set_grad_enabled(False)
        yield Row("peer: CT² release, one photo", 1, lambda: model.inference(*batch)[0].cpu(), 3)


def benchmark_authors_step(setup: Setup) -> Iterator[Row]:
    """On a GPU, in mixed precision, as its --amp option trains."""
    import torch

    from ct2.hardware import get_default_device

    if setup.authors:
        model, mixed = (
            _build_authors_model(setup.authors, 384, 12),
            get_default_device().type == "cuda",
        )
        loss = _import_from_checkout(setup.authors, "segm.engine").CrossEntropyLoss2d()
        optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9, nesterov=True)
        scaler = torch.amp.GradScaler(enabled=mixed)

        def step(lightness: Any, ab: Any, mask: Any) -> Any:
            with torch.autocast(get_default_device().type, enabled=mixed):
                _, logits, labels, regressed = model(lightness, ab, mask)
                smooth_l1 = torch.nn.functional.smooth_l1_loss(regressed, ab / 110)
                total = loss(logits, labels) + 10 * smooth_l1
            optimizer.zero_grad()
            scaler.scale(total).backward()
            scaler.step(optimizer)
            scaler.update()
            return total.detach()

        for photos in get_batch_sizes():
            label = f"peer: CT² release, training step with ViT-S, batch {photos}"
            yield build_step_row(label, photos, partial(step, *_create_authors_batch(photos)), 3)


def benchmark_authors_loader(setup: Setup) -> Iterator[Row]:
    import torch

    if setup.authors:
        torch.set_num_threads(1)
        # Its package imports a segmentation library, and its constructor reads pickles.
        for name in ("segm.data", "segm.data.utils"):
            sys.modules[name] = types.ModuleType(name)
        sys.modules["segm.data"].__path__ = [str(setup.authors / "segm/data")]
        dataset = object.__new__(_import_from_checkout(setup.authors, "segm.data.coco").COCODataset)
        vars(dataset).update(
            split="train", image_dir="", crop_size=256, add_mask=True, mask_num=4, n_cls=313,
            mask_random=False, mask_L=np.ones((4, 313), np.float32),
        )  # fmt: skip
        keys = [("", str(path)) for path in setup.photos[:32]]
        yield Row(
            "peer: CT² release, training input, one core",
            len(keys),
            partial(_call_for_each, dataset.get_img, keys),
        )


def benchmark_ddcolor(setup: Setup) -> Iterator[Row]:
    import cv2
    import torch

    from ct2.hardware import get_default_device

    if setup.ddcolor:
        for name in ("basicsr", "basicsr.archs"):  # these would import its training code
            sys.modules[name] = types.ModuleType(name)
            sys.modules[name].__path__ = [str(setup.ddcolor / name.replace(".", "/"))]
        package = _import_from_checkout(setup.ddcolor, "ddcolor")
        model = package.DDColor(
            "convnext-t", input_size=(256, 256), num_output_channels=2, last_norm="Spectral",
            do_normalize=False, num_queries=100, num_scales=3, dec_layers=9,
        )  # fmt: skip
        pipeline = package.ColorizationPipeline(model, input_size=256, device=get_default_device())
        picture, large = (
            torch.rand(1, 3, 256, 256).to(get_default_device()),
            setup.write_resized_photos(1, 4000, 3000)[0],
        )
        torch.set_grad_enabled(False)

        def colorize_file() -> None:
            cv2.imwrite(setup.temp_directory / "out.jpg", pipeline.process(cv2.imread(large)))

        yield Row(
            "peer: DDColor-T at 256 px, forward pass alone", 1, lambda: model(picture).cpu(), 8
        )
        yield Row("peer: DDColor-T at 256 px, 12-megapixel file to file", 1, colorize_file, 6)


def _call_for_each(function: Any, items: list[Any]) -> None:
    for item in items:
        function(item)
