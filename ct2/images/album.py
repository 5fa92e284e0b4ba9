"""Finds the prints on an album page, a contact sheet or a mount."""

from statistics import fmean
from typing import NamedTuple

import cv2
import numpy as np

_ANALYSIS_SIDE, _MIN_SIDE = 640, 48
_MAX_FLAT_RANGE = 7  # gray levels within 3 × 3 pixels
_MIN_FLAT_MARGIN = 0.85  # fraction of the image's perimeter
_MIN_PRINT_AREA = 0.006  # fraction of the image; a contact sheet's frame has about 0.015
_MIN_COVERAGE = 0.3  # the windows of a wall cover less
_MAX_CLUTTER = 0.25  # fraction of the page around the prints that is not flat, such as writing
_MAX_PAGE_RANGE = 45  # gray levels; uneven light changes a page less than a sky or a wall varies
_MAX_DEPTH = 3  # a scanner's lid, a mount and a print's own border


class Region(NamedTuple):
    """A print's bounding box in the image, and its outline [N, 2] as x and y within that box."""

    rows: slice
    columns: slice
    outline: np.ndarray

    def draw_mask(self) -> np.ndarray:
        shape = self.rows.stop - self.rows.start, self.columns.stop - self.columns.start
        return cv2.fillConvexPoly(np.zeros(shape, np.uint8), self.outline, 1).view(bool)


def find_prints(gray: np.ndarray, max_depth: int = _MAX_DEPTH) -> list[Region]:
    """Returns nothing for an ordinary photo, which is not rectangles on a plain background."""
    if not max_depth or min(gray.shape) < _MIN_SIDE or not _has_flat_margin(gray):
        return []
    small = _reduce_image(gray, min(1, _ANALYSIS_SIDE / max(gray.shape)))
    scale, regions = np.divide(gray.shape, small.shape)[::-1], []
    for outline in _find_outlines(small):
        corners = np.rint((outline + 0.5) * scale - 0.5).astype(np.int32)
        (left, top), (right, bottom) = corners.min(0).clip(0), corners.max(0) + 1
        rows, columns = slice(top, min(bottom, len(gray))), slice(left, min(right, gray.shape[1]))
        outer = Region(rows, columns, corners - (left, top))
        inset = round(2 * scale.max())  # excludes the blurred edge
        inner = find_prints(gray[rows, columns][inset:-inset, inset:-inset], max_depth - 1)
        regions += [_offset_region(each, top + inset, left + inset) for each in inner] or [outer]
    return regions


def _has_flat_margin(gray: np.ndarray) -> bool:
    """Rejects most ordinary photos from their outermost pixels alone, in microseconds."""
    depth = max(1, min(gray.shape) // 200)
    strips = gray[:depth], gray[-depth:], gray[:, :depth].T, gray[:, -depth:].T
    lines = [cv2.resize(strip, (_MIN_SIDE, 1), interpolation=cv2.INTER_AREA) for strip in strips]
    steps = np.abs(np.diff(np.vstack(lines) * (255 / np.iinfo(gray.dtype).max)))
    return bool((steps <= _MAX_FLAT_RANGE).mean() >= _MIN_FLAT_MARGIN)


def _reduce_image(gray: np.ndarray, scale: float) -> np.ndarray:
    size = [max(1, round(side * scale)) for side in gray.shape[::-1]]
    small = cv2.resize(gray, size, interpolation=cv2.INTER_AREA)
    return cv2.convertScaleAbs(small, alpha=255 / np.iinfo(gray.dtype).max)


def _find_outlines(gray: np.ndarray) -> list[np.ndarray]:
    page = _find_page(gray)
    if not page.any() or np.ptp(np.percentile(gray[page], [5, 95])) > _MAX_PAGE_RANGE:
        return []
    # The opening detaches writing and scratches. The erosion undoes the growth of each edge.
    solid = cv2.morphologyEx((~page).view(np.uint8), cv2.MORPH_OPEN, np.ones((7, 7), np.uint8))
    solid = cv2.erode(solid, np.ones((3, 3), np.uint8))
    contours = cv2.findContours(solid, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
    shapes = _merge_overlaps([c for c in contours if len(c) > 4 * 8], gray.shape)
    shapes = [s for s in shapes if cv2.contourArea(cv2.convexHull(s)) > _MIN_PRINT_AREA * gray.size]
    outlines = [cv2.boxPoints(cv2.minAreaRect(shape)) for shape in shapes]
    areas = np.array([cv2.contourArea(outline) for outline in outlines]) / gray.size
    is_print = np.array(list(map(_is_rectangle, shapes, outlines, strict=True)), bool)
    covered = np.zeros(gray.shape, np.uint8)
    cv2.fillPoly(covered, [outline.round().astype(np.int32) for outline in outlines], 1)
    around = page[cv2.dilate(covered, np.ones((5, 5), np.uint8)) == 0]
    is_clean = around.size > 0 and 1 - around.mean() <= _MAX_CLUTTER
    # An oval, or a print that blends into the page, counts only beside enough clear rectangles.
    is_clear = areas[is_print].sum() >= 0.45 * areas.sum() and areas.sum() >= _MIN_COVERAGE
    is_several = is_print.all() or is_print.sum() >= 2
    # The ground below a plain sky is a rectangle too, but it reaches three edges of the image.
    is_between = not covered[[1, -2]].any() or not covered[:, [1, -2]].any()
    return outlines if is_clean and is_clear and is_several and is_between else []


def _find_page(gray: np.ndarray) -> np.ndarray:
    """Returns the flat areas that reach the image's edge. They may be unevenly lit."""
    denoised, kernel = cv2.medianBlur(gray, 3), np.ones((3, 3), np.uint8)
    flat = cv2.morphologyEx(denoised, cv2.MORPH_GRADIENT, kernel) <= _MAX_FLAT_RANGE
    framed = np.pad(flat.view(np.uint8), 1, constant_values=1)
    cv2.floodFill(framed, None, (0, 0), 2)
    return framed[1:-1, 1:-1] == 2


def _merge_overlaps(contours: list[np.ndarray], shape: tuple[int, ...]) -> list[np.ndarray]:
    """Joins the parts of a print that an area of the page's own tone separates."""
    hulls = np.zeros(shape, np.uint8)
    for contour in contours:
        cv2.fillConvexPoly(hulls, cv2.convexHull(contour), 1)
    labels, groups = cv2.connectedComponents(hulls)[1], dict[int, list[np.ndarray]]()
    for contour in contours:
        groups.setdefault(labels[contour[0, 0, 1], contour[0, 0, 0]], []).append(contour)
    return [np.concatenate(group)[:, 0] for group in groups.values()]


def _is_rectangle(points: np.ndarray, corners: np.ndarray) -> bool:
    """True if `points` follow three sides of the rectangle `corners` for most of their length."""
    fractions, lengths = [], []
    for start, end in zip(corners, np.roll(corners, 1, axis=0), strict=True):
        lengths.append(length := max(1.0, float(np.linalg.norm(end - start))))
        x, y = (end - start) / length
        along, across = np.array([[x, y], [-y, x]]) @ (points - start).T
        supported = along[np.abs(across) <= 1.5 + 0.004 * length]
        fractions.append(len(np.unique(supported.round())) / length)
    return (
        sorted(fractions)[1] >= 0.5 and fmean(fractions) >= 0.65 and max(lengths) < 5 * min(lengths)
    )


def _offset_region(region: Region, top: int, left: int) -> Region:
    rows, columns, outline = region
    rows, columns = (
        slice(rows.start + top, rows.stop + top),
        slice(columns.start + left, columns.stop + left),
    )
    return Region(rows, columns, outline)
