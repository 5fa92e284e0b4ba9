"""One decoded page of an image file, with the metadata that the output preserves."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

Samples = tuple[np.ndarray, np.ndarray | None]  # color channels, and alpha


@dataclass
class Metadata:
    tags: dict[int, Any] = field(default_factory=dict)  # descriptive TIFF and EXIF tags
    dpi: tuple[float, float] | None = None
    xmp: bytes | None = None
    iptc: bytes | None = None
    text: dict[str, str] = field(default_factory=dict)  # PNG text chunks
    comment: bytes | None = None
    duration: float | None = None  # of an animation frame, in milliseconds
    play_count: int = 1  # of an animation; 0 is infinite
    bits: int | None = None  # bit depth of a HEIF or AVIF file
    lossless: bool | None = None  # None if the source's format has no lossy mode, or is TIFF
    uncompressed: bool = False  # the source is an uncompressed TIFF


@dataclass
class Page:
    pixels: np.ndarray  # [H, W] gray or [H, W, 3] RGB
    alpha: np.ndarray | None = None  # [H, W], with the dtype of `pixels`
    metadata: Metadata = field(default_factory=Metadata)
    # True if `pixels` are the stored samples, without rotation or color conversion.
    verbatim: bool = False

    def stack_alpha(self) -> np.ndarray:
        return self.pixels if self.alpha is None else np.dstack([self.pixels, self.alpha])

    def to_rgb8(self) -> np.ndarray:
        """Returns uint8 RGB [H, W, 3], composited over white."""
        pixels = to_8_bits(self.pixels)
        if pixels.ndim == 2:
            pixels = np.dstack([pixels] * 3)
        if self.alpha is None:
            return pixels
        inverted = (255 - pixels).astype(np.uint16) * to_8_bits(self.alpha)[..., None]
        return (255 - (inverted + 127) // 255).astype(np.uint8)


def to_8_bits(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    return ((np.arange(1 << 16) + 128) // 257).astype(np.uint8)[pixels]
