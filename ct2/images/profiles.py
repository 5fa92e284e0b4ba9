"""Converts pixels with an embedded ICC profile to sRGB. Invalid profiles are ignored."""

import struct
from functools import cache, lru_cache

import imagecodecs
import numpy as np

_COLOR_SPACES = {1: (b"GRAY", "gray"), 3: (b"RGB ", "rgb"), 4: (b"CMYK", "cmyk")}
_STRIP_ROWS = 256


def to_srgb(pixels: np.ndarray, profile: bytes | None) -> np.ndarray:
    """Converts gray [H, W], RGB or CMYK to sRGB. Returns `pixels` itself if already sRGB."""
    channels = 1 if pixels.ndim == 2 else pixels.shape[2]
    if profile is not None and not _needs_conversion(profile, channels):
        profile = None
    if profile is None and channels != 4:
        return pixels
    max_level = np.iinfo(pixels.dtype).max
    if profile is not None and channels == 1:
        ramp = np.arange(max_level + 1, dtype=pixels.dtype)[None]
        return _apply_profile(ramp, profile)[0, :, 1][pixels]
    rgb = np.empty((*pixels.shape[:2], 3), pixels.dtype)
    for row in range(0, len(pixels), _STRIP_ROWS):
        strip, output = pixels[row : row + _STRIP_ROWS], rgb[row : row + _STRIP_ROWS]
        if profile is None:
            inverted = (max_level - strip).astype(np.uint32)
            output[:] = (inverted[..., :3] * inverted[..., 3:] + max_level // 2) // max_level
        else:
            output[:] = _apply_profile(strip, profile)
    return rgb


@cache
def get_srgb_profile() -> bytes:
    """Returns an sRGB profile with a fixed creation date, so that output is reproducible."""
    profile = imagecodecs.cms_profile("srgb")
    return profile[:24] + struct.pack(">6H", 2000, 1, 1, 0, 0, 0) + profile[36:]


@lru_cache(maxsize=16)
def _needs_conversion(profile: bytes, channels: int) -> bool:
    """False if `profile` is corrupt, is for another color space, or is equivalent to sRGB."""
    if profile[16:20] != _COLOR_SPACES[channels][0]:
        return False
    levels = np.arange(0, 256, 51, dtype=np.uint8)
    probe = np.stack(np.meshgrid(*[levels] * channels), axis=-1).reshape(1, -1, channels)
    try:
        result = _apply_profile(probe[..., 0] if channels == 1 else probe, profile)
    except imagecodecs.CmsError:
        return False
    return channels == 4 or np.abs(result.astype(int) - probe).max() > 2


def _apply_profile(pixels: np.ndarray, profile: bytes) -> np.ndarray:
    return imagecodecs.cms_transform(
        np.ascontiguousarray(pixels),
        profile,
        get_srgb_profile(),
        colorspace=_COLOR_SPACES[1 if pixels.ndim == 2 else pixels.shape[2]][1],
        outcolorspace="rgb",
    )
