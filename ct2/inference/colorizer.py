"""The library's interface: a photo in, a PIL image out."""

import io
import os
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, Self

import torch
from PIL import Image

from ct2.captions.pairs import COLORLESS_WARNING, is_colorless
from ct2.color.lab import to_gray
from ct2.errors import PhotoError, UsageError
from ct2.hardware import Precision
from ct2.images.page import Page
from ct2.images.read import Photo, convert_pil_image
from ct2.images.result_image import ResultImage
from ct2.inference.attention_plot import draw_caption_attention
from ct2.inference.options import ColorizeOptions
from ct2.inference.pipeline import colorize_pages, prepare_input, unwrap_result
from ct2.inference.torch_predictor import TorchPredictor
from ct2.models.references import UriResolver, check_caption_support, resolve_model
from ct2.models.weights import load_network
from ct2.storage import parse_location

type Source = str | os.PathLike[str] | bytes | Image.Image


class Colorizer:
    """A loaded model. Several threads may share one."""

    resolve_uri: UriResolver | None = None  # set by the subclass in `ct2.api`

    def __init__(
        self, predictor: TorchPredictor, get_caption_predictor: Callable[[], TorchPredictor]
    ) -> None:
        self.predictor, self._get_caption_predictor = predictor, get_caption_predictor

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] | None = None,
        *,
        device: str | torch.device | None = None,
        precision: Precision = "auto",
    ) -> Self:
        """`model` is a shipped model's name, a model directory, or an MLflow URI.

        The default is `starter`, and `starter-captions` for the calls that give a caption.
        """
        directory = resolve_model(model, cls.resolve_uri)
        predictor = TorchPredictor.optimize(load_network(directory), device, precision)

        @cache
        def get_caption_predictor() -> TorchPredictor:
            if model is None:
                network = load_network(resolve_model(None, needs_captions=True))
                return TorchPredictor.optimize(network, device, precision)
            check_caption_support(directory)
            return predictor

        return cls(predictor, get_caption_predictor)

    def __call__(self, photo: Source, **options: Any) -> Image.Image:
        """Returns the photo in color, upright and at its own size, as 8-bit RGB or RGBA.

        `options` are the fields of `ColorizeOptions`, such as `caption` and `saturation`.
        The result's `save` writes the provenance mark.
        """
        parsed = ColorizeOptions.parse(options)
        predictor = self._get_caption_predictor() if parsed.caption else self.predictor
        if parsed.caption and is_colorless(parsed.caption):
            warnings.warn(f"the caption {COLORLESS_WARNING}", stacklevel=2)
        [result] = colorize_pages([(_decode_page(photo), parsed)], predictor)
        return ResultImage.from_page(unwrap_result(result), predictor.info.model_digest)

    def explain(self, photo: Source, caption: str) -> Image.Image:
        """Draws each word's attention map, and the OCCM, at each layer."""
        options = ColorizeOptions.parse({"caption": caption})
        predictor = self._get_caption_predictor()
        item = prepare_input(to_gray(_decode_page(photo).pixels), options, predictor.info)
        maps, occms = predictor.compute_caption_attention(item)
        if not len(occms):
            raise UsageError("this model has no OCCM: it was trained with model.decoupling false")
        return draw_caption_attention(item.lightness, str(item.caption).split(), maps, occms)


def _decode_page(source: Source) -> Page:
    if isinstance(source, Image.Image):
        return convert_pil_image(source)
    with io.BytesIO(source) if isinstance(source, bytes) else parse_location(source).open() as file:
        try:
            photo = Photo(file)
            if photo.page_count > 1:
                advice = "pass each as a PIL image, or use `ct2 colorize`"
                raise PhotoError(f"it has {photo.page_count} pages; {advice}")
            return next(photo.iter_pages())
        except PhotoError as error:
            name = "the photo" if isinstance(source, bytes) else os.fspath(source)
            raise PhotoError(f"{name}: {error}") from None
