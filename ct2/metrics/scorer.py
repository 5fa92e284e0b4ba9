"""Measures images against their originals, as one row of measurements per photo."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from ct2.captions.words import normalize_caption
from ct2.color.colorfulness import compute_colorfulness
from ct2.color.lab import to_gray, to_lab
from ct2.color.variation import TONED_VARIATION, compute_color_variation
from ct2.data.entry import Entry
from ct2.data.sources import read_entries
from ct2.errors import CT2Error, PhotoError
from ct2.hardware import Precision, get_default_device, should_use_bf16
from ct2.images.page import Page
from ct2.images.read import Photo
from ct2.images.sheet import create_thumbnail, encode_jpeg
from ct2.inference.kernels import disable_tf32
from ct2.inference.pipeline import colorize_arrays, unwrap_result
from ct2.inference.torch_predictor import TorchPredictor, stack_on_device
from ct2.metrics import GRAY, MODEL, ORIGINAL
from ct2.metrics.accumulator import CAPTION
from ct2.metrics.caption_scores import compute_caption_scores
from ct2.metrics.clip import Clip
from ct2.metrics.extractors import Inception, Vgg
from ct2.metrics.pixels import compute_psnr, compute_ssim
from ct2.metrics.protocol import crop_center, reduce_print
from ct2.metrics.stability import compute_damage_shift

type Row = dict[str, Any]  # `name`, and `SUBJECT/MEASURE` keys


class Scorer:
    def __init__(
        self,
        vgg: dict[str, Tensor] | None = None,
        inception: dict[str, Tensor] | None = None,
        precision: Precision = "auto",
        clip: Clip | None = None,
    ) -> None:
        self.device, self.clip = get_default_device(), clip
        self.bf16 = should_use_bf16(self.device, precision)
        disable_tf32(self.device, self.bf16)
        self.vgg = Vgg(vgg) if vgg else None
        self.inception = Inception(inception) if inception else None
        for network in filter(None, (self.vgg, self.inception)):
            network.to(self.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]

    def score_photos(
        self,
        photos: list[Entry],
        pictures: list[Entry],
        predictors: dict[str, TorchPredictor],
        size: int | None,
        with_damage: bool = False,
    ) -> pa.Table:
        """Scores each predictor's output for `photos`, or else the finished `pictures`.

        `size` is that of the center crop. None scores whole prints, which have no true colors.
        """
        originals = [_read_crop(photo, size) for photo in photos]
        grays = list(map(to_gray, originals))
        captions = [photo.caption and normalize_caption(photo.caption) for photo in photos]
        subjects = {ORIGINAL: originals, GRAY: [Page(gray).to_rgb8() for gray in grays]}
        subjects[MODEL] = [_read_crop(picture, size) for picture in pictures]
        subjects |= {key: colorize_arrays(grays, captions, p) for key, p in predictors.items()}
        rows = []
        for index, (photo, caption) in enumerate(zip(photos, captions, strict=True)):
            images = {subject: group[index] for subject, group in subjects.items()}
            row = {"name": photo.name} | self.measure_images(images, has_truth=size is not None)
            for subject, image in images.items():  # for the report
                row[f"{subject}/jpeg"] = encode_jpeg(create_thumbnail(image, 256))
            for subject, predictor in predictors.items():
                scores = compute_caption_scores(predictor, grays[index], caption)
                row |= {f"{subject}/{metric}": value for metric, value in scores}
                if with_damage:
                    shift = compute_damage_shift(predictor, grays[index], caption, images[subject])
                    row[f"{subject}/damage_shift"] = shift
            if caption and self.clip:
                embeddings = self.clip.embed_inputs(list(images.values()), caption)
                row |= zip((f"{s}/embedding" for s in (*images, CAPTION)), embeddings, strict=True)
            rows.append(row | {"precision": "bf16" if self.bf16 else "fp32"})
        return build_table(rows)

    def measure_images(self, images: dict[str, np.ndarray], has_truth: bool = True) -> Row:
        """`images` holds one photo's image for each subject, starting with the original."""
        original, row = images[ORIGINAL], dict[str, Any]()
        features = self._extract_features(images) if has_truth else {}
        for index, (subject, image) in enumerate(images.items()):
            values = {measure: rows[index] for measure, rows in features.items()}
            values["colorfulness"] = compute_colorfulness(image)
            values["color_variation"] = compute_color_variation(image)
            values["toned"] = float(values["color_variation"] < TONED_VARIATION)
            values["ab"] = to_lab(image[::4, ::4])[..., 1:].ravel()
            if subject == ORIGINAL:
                values.pop("lpips", None)
            elif has_truth:
                values["psnr"] = compute_psnr(image, original)
                values["ssim"] = compute_ssim(image, original)
            row |= {f"{subject}/{measure}": value for measure, value in values.items()}
        return row

    def _extract_features(self, images: dict[str, np.ndarray]) -> dict[str, Any]:
        features: dict[str, Tensor] = {}
        with torch.no_grad(), torch.autocast(self.device.type, torch.bfloat16, self.bf16):
            batch = stack_on_device(list(images.values()), self.device).permute(0, 3, 1, 2) / 255
            if self.vgg:
                features["lpips"], features["frechet_vgg"] = self.vgg(batch)
            if self.inception:
                features["fid"] = self.inception(batch)
        return {measure: values.cpu().numpy() for measure, values in features.items()}


def build_table(rows: list[Row]) -> pa.Table:
    """A key that a row lacks becomes null."""
    keys = dict.fromkeys(key for row in rows for key in row)
    return pa.table({key: [row.get(key) for row in rows] for key in keys})


def _read_crop(entry: Entry, size: int | None) -> np.ndarray:
    try:
        photo = Photo(unwrap_result(next(read_entries([entry]))))
        rgb = next(photo.iter_pages()).to_rgb8()
        return crop_center(rgb, size) if size else reduce_print(rgb)
    except PhotoError as error:  # skipping the photo would silently change the scores
        raise CT2Error(f"cannot score {entry.name} in {entry.file}: {error}") from None
