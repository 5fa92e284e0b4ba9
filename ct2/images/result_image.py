"""The PIL image that the library returns."""

import io
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from PIL import Image

from ct2.images.exif import XMP
from ct2.images.formats import SUFFIXES, get_format
from ct2.images.page import Metadata, Page, to_8_bits
from ct2.images.provenance import mark_colorized
from ct2.images.samples import split_alpha
from ct2.images.write import build_save_options, write_photo


class ResultImage(Image.Image):
    """An image whose `save` writes the provenance mark and the resolution.

    Like Pillow's, it omits the source's other metadata, which may hold a GPS position.
    """

    _metadata: Metadata

    @classmethod
    def from_page(cls, page: Page, model_digest: str) -> Self:
        """Returns 8-bit RGB or RGBA. All metadata is in `info`, under Pillow's keys."""
        image = cast(Self, Image.fromarray(to_8_bits(page.stack_alpha())))
        image.__class__ = cls  # Pillow has no constructor for a subclass
        image._metadata = Metadata(dpi=page.metadata.dpi, lossless=page.metadata.lossless)
        mark_colorized(image._metadata, model_digest)
        image.info.update(build_save_options(page.metadata))
        return image

    def save(self, fp: Any, format: str | None = None, **params: Any) -> None:
        """Without `params`, encodes as `ct2 colorize` does. With them, Pillow encodes."""
        is_path = isinstance(fp, str | bytes | os.PathLike)
        name = fp if is_path else getattr(fp, "name", "")
        target = format.upper() if format else get_format(os.fsdecode(name))
        if target not in SUFFIXES:
            return super().save(fp, format, **params)
        if params:
            dpi = params.get("dpi", self._metadata.dpi)  # so that EXIF does not contradict it
            metadata = replace(self._metadata, dpi=dpi)
            options = build_save_options(metadata, target)
            if target == "TIFF":  # Pillow takes a TIFF's XMP only as a tag
                exif, tags = params.get("exif", b""), Image.Exif()
                tags.load(exif if isinstance(exif, bytes) else exif.tobytes())
                tags[XMP] = params.get("xmp", metadata.xmp)
                params["exif"] = tags
            return super().save(fp, format, **options | params)
        buffer = io.BytesIO()
        write_photo([Page(*split_alpha(np.asarray(self)), self._metadata)], target, buffer)
        (Path(os.fsdecode(fp)).write_bytes if is_path else fp.write)(buffer.getvalue())

    def __getstate__(self) -> list[Any]:
        return [*super().__getstate__(), self._metadata]

    def __setstate__(self, state: list[Any]) -> None:
        *image_state, self._metadata = state
        super().__setstate__(image_state)
