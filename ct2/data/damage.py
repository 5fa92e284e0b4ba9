"""Simulates the scan of an old print: its film, its lens, its decay and its digitization."""

import math

import cv2
import numpy as np

_FIELD_SIDE = 32  # smooth variations are computed at this size, and then enlarged


def simulate_old_print(rgb: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Converts uint8 RGB [H, W, 3] to uint8 gray [H, W]. Each defect has its own probability."""
    gray = _expose_film(rgb, rng)
    if rng.random() < 0.6:
        gray = cv2.GaussianBlur(gray, (0, 0), rng.uniform(0.3, 1.3))
    gray = _apply_tone_curve(gray, rng)
    for probability, add_defect in (
        (0.5, _add_uneven_fading), (0.3, _add_scratches), (0.15, _add_ripple), (0.6, _add_grain),
    ):  # fmt: skip
        if rng.random() < probability:
            gray = add_defect(gray, rng)
    return _digitize_print((gray.clip(0, 1) * 255 + 0.5).astype(np.uint8), rng)


def _expose_film(rgb: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Film before about 1930 is blind to red, so it shows dark lips and skin, and a white sky."""
    concentrations = [0.3, 4.0, 5.0] if rng.random() < 0.25 else [3.0, 5.0, 2.0]
    weights = rng.dirichlet(concentrations).astype(np.float32)
    return cv2.transform(rgb.astype(np.float32), weights[None] / 255)


def _apply_tone_curve(gray: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    levels = np.linspace(0, 1, 256, dtype=np.float32) ** math.exp(rng.uniform(-0.35, 0.35))
    levels += rng.uniform(-0.3, 0.8) * (levels**2 * (3 - 2 * levels) - levels)  # contrast
    black, white = rng.triangular(-0.06, 0.02, 0.3), rng.triangular(0.7, 0.98, 1.1)
    return cv2.LUT(cv2.convertScaleAbs(gray, alpha=255), black + (white - black) * levels)


def _add_uneven_fading(gray: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Adds a dark or light vignette, and stains of two sizes."""
    axis = np.linspace(-1, 1, _FIELD_SIDE, dtype=np.float32)
    field = (axis**2 + axis[:, None] ** 2) * rng.uniform(-0.12, 0.08)
    for side, strength in ((4, 0.05), (14, 0.025)):
        noise = rng.standard_normal((side, side), np.float32) * rng.uniform(0, strength)
        field += cv2.resize(noise, field.shape, interpolation=cv2.INTER_CUBIC)
    return gray + cv2.resize(field, gray.shape[::-1])


def _add_scratches(gray: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draws lines, most of which are so short that they are dust."""
    mask = np.zeros(gray.shape, np.uint8)
    for _ in range(rng.integers(1, 16)):
        start = rng.random(2) * gray.shape[::-1]
        end = start + rng.standard_normal(2) * (len(gray) / 3 if rng.random() < 0.2 else 1.5)
        points = start.astype(int).tolist(), end.astype(int).tolist()
        cv2.line(mask, *points, rng.uniform(50, 220), 1, cv2.LINE_AA)
    return gray + mask * np.float32(1 / 255) * (float(rng.random() < 0.7) - gray)


def _add_ripple(gray: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Imitates the moiré of a scanned halftone, or textured paper."""
    angle, frequency = rng.uniform(0, math.pi), rng.uniform(0.4, 2.5)
    rows, columns = (np.arange(side, dtype=np.float32) * frequency for side in gray.shape)
    phases = rows[:, None] * math.cos(angle) + columns * math.sin(angle)
    return gray + np.sin(phases) * rng.uniform(0.005, 0.05)


def _add_grain(gray: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    shape = [math.ceil(side / rng.uniform(1, 2)) for side in gray.shape]
    noise = (rng.random(shape, np.float32) - 0.5) * rng.uniform(0, 0.12)
    return gray + cv2.resize(noise, gray.shape[::-1])


def _digitize_print(gray: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if rng.random() < 0.1:  # a scanner's dust removal
        gray = cv2.medianBlur(gray, 3 if rng.random() < 0.7 else 5)
    if rng.random() < 0.25:
        jpeg = cv2.imencode(".jpg", gray, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(12, 70))])[1]
        gray = cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE)
    return gray
