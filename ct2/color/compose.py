"""Combines low-resolution chroma with a full-size gray image, edge-aware and within the gamut."""

from functools import partial

import cv2
import numpy as np

from ct2.color.lab import f32, jit_kernel
from ct2.color.srgb import KNEE, OFFSET, RGB_FROM_XYZ, SLOPE, get_level_table, get_lightness_table

_RADIUS = 4  # guided filter radius in working pixels: about a third of an encoder patch
_EPSILON = 3.0**2  # guided filter regularizer: windows with less L* variance are smoothed
_BLOCK_WIDTH = 512
_BLACK_FADE, _WHITE_FADE = 8.0, 3.0  # L* ranges over which chroma fades to zero


def compose_rgb(gray: np.ndarray, lightness: np.ndarray, ab: np.ndarray) -> np.ndarray:
    """Returns sRGB [H, W, 3] with the L* and dtype of `gray` [H, W].

    `lightness` [h, w] is the network's input, and `ab` [h', w', 2] is its output.
    """
    rgb = np.empty((*gray.shape, 3), gray.dtype)
    pixels = np.ascontiguousarray(gray).view()
    pixels.flags.writeable = False  # so that numba compiles for one array type
    tables = get_lightness_table(gray.dtype), get_level_table(gray.dtype)
    _fill_rgb(pixels, _fit_guided_filter(lightness, ab), *tables, rgb)
    return rgb


def _fit_guided_filter(lightness: np.ndarray, ab: np.ndarray) -> np.ndarray:
    """Fits He et al.'s guided filter. Returns [6, h, w]: a and b slopes, offsets, min and max L*.

    Evaluating these linear models on full-size L* aligns color edges with the photo's edges.
    """
    window_shape = (2 * _RADIUS + 1,) * 2
    box_filter = partial(cv2.blur, ksize=window_shape)
    lightness_mean = box_filter(lightness)
    variance = np.maximum(box_filter(lightness * lightness) - lightness_mean * lightness_mean, 0)
    slopes, offsets = [], []
    for channel in cv2.split(cv2.resize(ab, lightness.shape[::-1])):
        channel_mean = box_filter(channel)
        covariance = box_filter(lightness * channel) - lightness_mean * channel_mean
        slope = covariance / (variance + _EPSILON)
        slopes.append(box_filter(slope))
        offsets.append(box_filter(channel_mean - slope * lightness_mean))
    # Dust and fine detail fall outside a window's L* range; clamping prevents extrapolation.
    window = np.ones(window_shape, np.uint8)
    low, high = cv2.erode(lightness, window), cv2.dilate(lightness, window)
    return np.stack([*slopes, *offsets, low, high])


@jit_kernel
def _fill_rgb(
    gray: np.ndarray, planes: np.ndarray, lightness: np.ndarray, levels: np.ndarray, rgb: np.ndarray
) -> None:
    height, width = gray.shape
    upper, lower = np.empty((6, width), f32), np.empty((6, width), f32)
    row = np.empty(width, f32)
    indices = np.empty((3, width), np.uint32)
    cached_y = -1
    for y in range(height):
        source_y, weight = _map_coordinate(y, height, planes.shape[1])
        if source_y != cached_y:
            _upsample_row(planes, source_y, upper)
            _upsample_row(planes, min(source_y + 1, planes.shape[1] - 1), lower)
            cached_y = source_y
        for x in range(width):
            row[x] = lightness[gray[y, x]]
        for start in range(0, width, _BLOCK_WIDTH):  # blocks fit in the L1 cache
            _convert_block(row, upper, lower, weight, f32(len(levels) - 1), indices, start)
        for x in range(width):
            for channel in range(3):
                rgb[y, x, channel] = levels[indices[channel, x]]


@jit_kernel
def _map_coordinate(index: int, size: int, source_size: int) -> tuple[int, np.float32]:
    position = min(max((index + 0.5) * source_size / size - 0.5, 0.0), source_size - 1.0)
    return int(position), f32(position - int(position))


@jit_kernel
def _upsample_row(planes: np.ndarray, y: int, out: np.ndarray) -> None:
    for x in range(out.shape[1]):
        left, weight = _map_coordinate(x, out.shape[1], planes.shape[2])
        right = min(left + 1, planes.shape[2] - 1)
        for plane in range(6):
            first, second = planes[plane, y, left], planes[plane, y, right]
            out[plane, x] = first + weight * (second - first)


@jit_kernel
def _convert_block(
    row: np.ndarray,
    upper: np.ndarray,
    lower: np.ndarray,
    w1: np.float32,  # weight of `lower`
    max_index: np.float32,
    out: np.ndarray,
    start: int,
) -> None:
    """Writes level table indices for a block of `row`. Branch-free, so that it vectorizes."""
    m, w0, zero, half, one = RGB_FROM_XYZ, f32(1) - w1, f32(0), f32(0.5), f32(1)
    for x in range(np.uint64(start), np.uint64(min(start + _BLOCK_WIDTH, len(row)))):
        lightness = row[x]
        low, high = w0 * upper[4, x] + w1 * lower[4, x], w0 * upper[5, x] + w1 * lower[5, x]
        guide = min(max(lightness, low), high)
        white_fade = (f32(100) - lightness) * f32(1 / _WHITE_FADE)
        fade = min(one, lightness * f32(1 / _BLACK_FADE), white_fade)
        a = w0 * (upper[0, x] * guide + upper[2, x]) + w1 * (lower[0, x] * guide + lower[2, x])
        b = w0 * (upper[1, x] * guide + upper[3, x]) + w1 * (lower[1, x] * guide + lower[3, x])
        fy = (lightness + f32(16)) * f32(1 / 116)
        luma = min(max(_invert_lab_curve(fy), zero), one)
        dx = _invert_lab_curve(fy + a * fade * f32(1 / 500)) - luma
        dz = _invert_lab_curve(fy - b * fade * f32(1 / 200)) - luma
        dr = m[0, 0] * dx + m[0, 2] * dz
        dg = m[1, 0] * dx + m[1, 2] * dz
        db = m[2, 0] * dx + m[2, 2] * dz
        # Gamut mapping: scaling toward the gray of equal luminance preserves L*.
        max_positive, max_negative = max(dr, dg, db, f32(1e-9)), max(-dr, -dg, -db, f32(1e-9))
        scale = min(one, (one - luma) / max_positive, luma / max_negative)
        out[0, x] = np.int32(np.sqrt(min(max(luma + scale * dr, zero), one)) * max_index + half)
        out[1, x] = np.int32(np.sqrt(min(max(luma + scale * dg, zero), one)) * max_index + half)
        out[2, x] = np.int32(np.sqrt(min(max(luma + scale * db, zero), one)) * max_index + half)


@jit_kernel
def _invert_lab_curve(t: np.float32) -> np.float32:
    return t * t * t if t > f32(KNEE) else (t - f32(OFFSET)) * f32(1 / SLOPE)
