"""Converts sRGB to gray and to Lab, with compiled kernels that release the GIL."""

import numba
import numpy as np

from ct2.color.srgb import KNEE, OFFSET, SLOPE, XYZ_FROM_RGB, get_level_table, get_linear_table

jit_kernel = numba.njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
f32 = np.float32


def to_gray(pixels: np.ndarray) -> np.ndarray:
    """Converts `pixels` [H, W] or [H, W, 3] to gray [H, W] with the same L* and dtype."""
    if pixels.ndim == 2:
        return pixels
    gray = np.empty(pixels.shape[:2], pixels.dtype)
    tables = get_linear_table(pixels.dtype), get_level_table(pixels.dtype)
    _fill_gray(flatten_readonly(pixels), *tables, gray.reshape(-1))
    return gray


def to_lab(rgb: np.ndarray) -> np.ndarray:
    """Converts uint8 or uint16 sRGB [..., 3] to float32 Lab [..., 3]."""
    planes = np.empty((3, rgb.size // 3), np.float32)
    _fill_lab(flatten_readonly(rgb), get_linear_table(rgb.dtype), planes)
    return np.moveaxis(planes.reshape(3, *rgb.shape[:-1]), 0, -1)


def flatten_readonly(array: np.ndarray) -> np.ndarray:
    """Returns a read-only 1-D array, so that numba compiles each kernel for one array type."""
    values = np.ascontiguousarray(array).reshape(-1)
    values.flags.writeable = False
    return values


@jit_kernel
def _fill_gray(rgb: np.ndarray, linear: np.ndarray, levels: np.ndarray, gray: np.ndarray) -> None:
    max_index = f32(len(levels) - 1)
    wr, wg, wb = XYZ_FROM_RGB[1, 0], XYZ_FROM_RGB[1, 1], XYZ_FROM_RGB[1, 2]
    for i in range(len(gray)):
        y = wr * linear[rgb[3 * i]] + wg * linear[rgb[3 * i + 1]] + wb * linear[rgb[3 * i + 2]]
        gray[i] = levels[np.uint32(min(np.sqrt(y), f32(1)) * max_index + f32(0.5))]


@jit_kernel
def _fill_lab(rgb: np.ndarray, linear: np.ndarray, lab: np.ndarray) -> None:
    matrix = XYZ_FROM_RGB
    x, y, z = lab[0], lab[1], lab[2]
    for i in range(len(x)):
        r, g, b = linear[rgb[3 * i]], linear[rgb[3 * i + 1]], linear[rgb[3 * i + 2]]
        x[i] = matrix[0, 0] * r + matrix[0, 1] * g + matrix[0, 2] * b
        y[i] = matrix[1, 0] * r + matrix[1, 1] * g + matrix[1, 2] * b
        z[i] = matrix[2, 0] * r + matrix[2, 1] * g + matrix[2, 2] * b
    values = lab.reshape(-1)
    for i in range(len(values)):
        t = values[i]
        # Cube root by two Halley steps from t^(5/16): float32-exact, and unlike cbrt it vectorizes.
        fourth_root = np.sqrt(np.sqrt(max(t, f32(KNEE**3))))
        root = fourth_root * np.sqrt(np.sqrt(fourth_root))
        for _ in range(2):
            cube = root * root * root
            root *= (cube + t + t) / (cube + cube + t)
        values[i] = root if t > f32(KNEE**3) else t * f32(SLOPE) + f32(OFFSET)
    for i in range(len(x)):
        fx, fy, fz = x[i], y[i], z[i]
        x[i], y[i], z[i] = f32(116) * fy - f32(16), f32(500) * (fx - fy), f32(200) * (fy - fz)
