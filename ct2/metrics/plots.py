"""Plots of the ab plane, like the paper's Figures 3 and 4.

Margins are fixed and scales are drawn as exponents: matplotlib's own layout and logarithmic ticks
take several times as long as all the rest.
"""

import io
import warnings
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from skimage.color import lab2rgb

from ct2.color.prior import ColorPrior
from ct2.color.tokens import AB_LIMIT, BAND_WIDTH, GRID_SIZE, TOKEN_AB, TOKEN_CELL, TOKEN_STEP

_SIDE, _MARGIN = 2.8, 0.75  # inches: of a panel, and around it


def plot_prior(histogram: np.ndarray, prior: ColorPrior) -> bytes:
    figure, [[colors, pixels, tokens, weights]] = _create_figure(1, 4, colorbars=2)
    _draw_swatches(colors, "The tokens at L* = 60", np.ones(len(TOKEN_AB), bool), 60)
    planes = {"Pixels": histogram.sum(axis=0)}
    planes["Prior of the 313 tokens"] = _scatter_on_grid(np.array(prior.probabilities))
    _draw_densities([pixels, tokens], planes)
    exponents = np.ma.log10(_scatter_on_grid(np.array(prior.class_weights)))
    _add_colorbar(_draw_plane(weights, "Class weights", exponents), "log₁₀ of the weight")
    return _encode_png(figure)


def plot_masks(histogram: np.ndarray, prior: ColorPrior) -> bytes:
    figure, [upper, lower] = _create_figure(2, len(histogram))
    lows = [band * BAND_WIDTH for band in range(len(histogram))]
    titles = [f"L* {low} to {low + BAND_WIDTH}" for low in lows]
    _draw_densities(upper, dict(zip(titles, histogram, strict=True)))
    for axes, allowed, low in zip(lower, prior.get_mask_table(), lows, strict=True):
        _draw_swatches(axes, f"{allowed.sum()} tokens allowed", allowed, low + BAND_WIDTH / 2)
    return _encode_png(figure)


def plot_distributions(histograms: dict[str, np.ndarray]) -> bytes:
    figure, [row] = _create_figure(1, len(histograms))
    _draw_densities(row, histograms)
    return _encode_png(figure)


def _create_figure(rows: int, columns: int, colorbars: int = 1) -> tuple[Figure, list[list[Axes]]]:
    """The last `colorbars` columns have room for a colorbar on their right."""
    lefts = [
        _MARGIN + (_SIDE + _MARGIN) * column + _MARGIN * max(0, column - columns + colorbars)
        for column in range(columns)
    ]
    width, height = lefts[-1] + _SIDE + 1.5 * _MARGIN, (_SIDE + 1.2 * _MARGIN) * rows
    figure = Figure((width, height))

    def add_panel(left: float, row: int) -> Axes:
        bottom = (rows - 1 - row) / rows + 0.7 * _MARGIN / height
        return figure.add_axes((left / width, bottom, _SIDE / width, _SIDE / height))

    return figure, [[add_panel(left, row) for left in lefts] for row in range(rows)]


def _draw_densities(row: list[Axes], planes: dict[str, np.ndarray]) -> None:
    for axes, (title, counts) in zip(row, planes.items(), strict=True):
        exponents = np.ma.log10(counts / max(counts.sum(), 1e-12))
        image = _draw_plane(axes, title, exponents, vmin=-8, vmax=-1, cmap="magma_r")
    _add_colorbar(image, "log₁₀ of the fraction")


def _add_colorbar(image: AxesImage, label: str) -> None:
    colorbar_axes = image.axes.inset_axes((1.04, 0, 0.04, 1))
    image.axes.figure.colorbar(image, cax=colorbar_axes, label=label)


def _draw_swatches(axes: Axes, title: str, allowed: np.ndarray, lightness: float) -> None:
    with warnings.catch_warnings(action="ignore"):  # many tokens are out of gamut at one L*
        rgb = lab2rgb(np.column_stack([np.full(len(TOKEN_AB), lightness), TOKEN_AB]))
    _draw_plane(axes, title, _scatter_on_grid(np.column_stack([rgb, allowed])))


def _scatter_on_grid(values: np.ndarray) -> np.ndarray:
    grid = np.zeros((GRID_SIZE * GRID_SIZE, *values.shape[1:]))
    grid[TOKEN_CELL] = values
    return grid.reshape(GRID_SIZE, GRID_SIZE, *values.shape[1:])


def _draw_plane(axes: Axes, title: str, plane: np.ndarray, **options: Any) -> AxesImage:
    edge, ticks = AB_LIMIT + (TOKEN_STEP / 2 if len(plane) == GRID_SIZE else 0), (-100, 0, 100)
    axes.set(xlabel="b", ylabel="a", xticks=ticks, yticks=ticks)
    axes.set_title(title, y=1)
    axes.yaxis.set_label_coords(-0.14, 0.5)
    axes.xaxis.set_label_coords(0.5, -0.1)
    return axes.imshow(plane, extent=(-edge, edge, edge, -edge), interpolation="nearest", **options)


def _encode_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100, pil_kwargs={"compress_level": 2})
    return buffer.getvalue()
