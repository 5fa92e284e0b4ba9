"""Colorizes decoded pages. Every interface goes through `colorize_pages`. Imports no torch."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np

from ct2.color.compose import compose_rgb
from ct2.color.lab import to_gray
from ct2.color.working import resize_lightness
from ct2.errors import CT2Error
from ct2.images.album import Region, find_prints
from ct2.images.page import Page
from ct2.images.provenance import mark_colorized
from ct2.images.xmp_update import remove_regions
from ct2.inference.options import ColorizeOptions

_MAX_BATCH_BYTES = 256 << 20  # of the full-size pages that wait for a prediction
_GROUP_SCALE = 2  # multiplies the working size of a group photo
_MIN_GROUP_SCALE = 1.5  # a photo that is smaller than this, in working sizes, has no more detail


class NetworkInput(NamedTuple):
    lightness: np.ndarray  # L* [h, w] at the working resolution
    caption: str | None = None  # normalized


class Prediction(NamedTuple):
    ab: np.ndarray  # [h', w', 2]
    is_group: bool = False  # it has many people, too small for the working size


class PredictorInfo(NamedTuple):
    default_size: int
    patch_size: int
    batch_size: int
    model_digest: str
    earlier_digests: tuple[str, ...] = ()


class Predictor(Protocol):
    """A runtime that executes a network, in this process or in another."""

    info: PredictorInfo

    def predict(self, inputs: Sequence[NetworkInput]) -> list[Prediction]:
        """Returns one prediction for each input."""


class PreparedPage(NamedTuple):
    gray: Page  # at full size
    options: ColorizeOptions
    prints: list[Region]  # those on an album page; none in an ordinary photo
    crops: list[np.ndarray]  # views of each print, or the whole photo
    network_inputs: list[NetworkInput]  # one for each crop


type Request = tuple[Page, ColorizeOptions | None]  # without options, the page passes through
type Attempt[Value] = Value | Exception  # an error is a value, so that it affects only its page
type _Batch = list[Attempt[PreparedPage | Page]]


def colorize_pages(
    requests: Iterable[Attempt[Request]], predictor: Predictor
) -> Iterator[Attempt[Page]]:
    """Yields one result per request, in order. It reads at most one batch ahead."""
    for batch in _prepare_batches(requests, predictor.info):
        predictions = _predict_batch(batch, predictor)
        while batch:  # popped, so that each gray page is freed before the next is decoded
            yield _compose_page(batch.pop(0), predictions.pop(0), predictor.info)


def colorize_arrays(
    grays: Sequence[np.ndarray], captions: Sequence[str], predictor: Predictor
) -> list[np.ndarray]:
    """Returns RGB for each gray array, with the default options. A caption may be empty."""
    options = (ColorizeOptions.parse({"caption": caption or None}) for caption in captions)
    results = colorize_pages(zip(map(Page, grays), options, strict=True), predictor)
    return [unwrap_result(result).pixels for result in results]


def unwrap_result[Value](result: Attempt[Value]) -> Value:
    if isinstance(result, Exception):
        raise result
    return result


def prepare_input(gray: np.ndarray, options: ColorizeOptions, info: PredictorInfo) -> NetworkInput:
    lightness = resize_lightness(gray, options.size or info.default_size, info.patch_size)
    return NetworkInput(lightness, options.caption)


def _prepare_request(
    page: Page, options: ColorizeOptions | None, info: PredictorInfo
) -> PreparedPage | Page:
    if not options:
        return page
    page.pixels = gray = to_gray(page.pixels)  # this frees the color samples of a large scan
    prints = [] if options.whole_image else find_prints(gray)
    crops = [gray[region.rows, region.columns] for region in prints] or [gray]
    inputs = [prepare_input(crop, options, info) for crop in crops]
    return PreparedPage(page, options, prints, crops, inputs)


def _prepare_batches(requests: Iterable[Attempt[Request]], info: PredictorInfo) -> Iterator[_Batch]:
    batch: _Batch = []
    for request in requests:
        try:
            batch.append(_prepare_request(*unwrap_result(request), info))
        except Exception as error:
            batch.append(error)
        del request
        pages = (item.gray if isinstance(item, PreparedPage) else item for item in batch)
        byte_count = sum(page.pixels.nbytes for page in pages if isinstance(page, Page))
        if len(batch) == info.batch_size or byte_count >= _MAX_BATCH_BYTES:
            yield batch
            batch = []
    yield batch


def _predict_batch(batch: _Batch, predictor: Predictor) -> list[Attempt[list[np.ndarray]]]:
    """Returns the ab of each page's crops. Group photos are predicted again, at a larger size."""
    counts = [len(page.crops) if isinstance(page, PreparedPage) else 0 for page in batch]
    crops = [(p, i) for p in batch if isinstance(p, PreparedPage) for i in range(len(p.crops))]

    def predict_crops(keys: Sequence[int]) -> dict[int, Prediction]:
        inputs = [page.network_inputs[index] for page, index in map(crops.__getitem__, keys)]
        return dict(zip(keys, predictor.predict(inputs) if inputs else (), strict=True))

    try:
        predictions = predict_crops(range(len(crops)))
        groups = (key for key, prediction in predictions.items() if prediction.is_group)
        predictions |= predict_crops(
            [k for k in groups if _enlarge_input(*crops[k], predictor.info)]
        )
    except Exception as error:  # wrapped, so that it is not mistaken for a fault of the photos
        cause = str(error) or type(error).__name__
        return [CT2Error(f"prediction failed: {cause}")] * len(batch)
    grids = (prediction.ab for prediction in predictions.values())
    return [list(islice(grids, count)) for count in counts]


def _enlarge_input(page: PreparedPage, index: int, info: PredictorInfo) -> bool:
    """Replaces a crop's input with a larger one, unless it is small or the user chose a size."""
    crop, size = page.crops[index], info.default_size
    if page.options.size not in (None, size) or crop.size < (_MIN_GROUP_SCALE * size) ** 2:
        return False
    options = page.options.model_copy(update={"size": _GROUP_SCALE * size})
    page.network_inputs[index] = prepare_input(crop, options, info)
    return True


def _compose_page(
    page: Attempt[PreparedPage | Page], prediction: Attempt[list[np.ndarray]], info: PredictorInfo
) -> Attempt[Page]:
    if not isinstance(page, PreparedPage):
        return page
    try:
        gray, options = page.gray, page.options
        rgb = _compose_prints(page, unwrap_result(prediction))
        mark_colorized(gray.metadata, info.model_digest)
        if not options.compare:
            return Page(rgb, gray.alpha, gray.metadata)
        gray.metadata.xmp = remove_regions(gray.metadata.xmp)
        rgb = np.hstack([np.broadcast_to(gray.pixels[..., None], rgb.shape), rgb])
        return Page(rgb, None if gray.alpha is None else np.hstack([gray.alpha] * 2), gray.metadata)
    except Exception as error:
        return error


def _compose_prints(page: PreparedPage, predictions: list[np.ndarray]) -> np.ndarray:
    if not all(np.isfinite(ab).all() for ab in predictions):
        raise CT2Error("the model predicted values that are not finite")
    gray, inputs = page.gray.pixels, zip(page.network_inputs, predictions, strict=True)
    chroma = [(item.lightness, ab * page.options.saturation) for item, ab in inputs]
    if not page.prints:
        return compose_rgb(gray, *chroma[0])
    rgb = np.dstack([gray] * 3)  # the page stays neutral
    for region, (lightness, ab) in zip(page.prints, chroma, strict=True):
        box = region.rows, region.columns
        np.copyto(
            rgb[box], compose_rgb(gray[box], lightness, ab), where=region.draw_mask()[..., None]
        )
    return rgb
