import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from skimage.color import rgb2lab
from support import create_photo

from ct2.color.colorfulness import compute_colorfulness
from ct2.color.compose import compose_rgb
from ct2.color.histogram import add_to_histogram, count_tokens, create_histogram
from ct2.color.lab import to_gray, to_lab
from ct2.color.prior import ColorPrior
from ct2.color.tensors import gray_to_lightness, lab_to_rgb, rgb_to_lab
from ct2.color.tokens import TOKEN_AB
from ct2.color.working import compute_working_size, resize_lightness

RGB_IMAGES = arrays(np.uint8, st.tuples(st.integers(1, 12), st.integers(1, 12), st.just(3)))


def test_tokens_are_313_sorted_grid_points():
    points = [tuple(point) for point in TOKEN_AB]
    assert len(set(points)) == 313
    assert points == sorted(points)
    assert (points[0], points[-1]) == ((-90, 50), (100, 0))


@given(RGB_IMAGES)
def test_lab_matches_scikit_image(rgb):
    expected_lab = rgb2lab(rgb)
    np.testing.assert_allclose(to_lab(rgb), expected_lab, atol=0.02)
    np.testing.assert_allclose(to_lab(rgb.astype(np.uint16) * 257), expected_lab, atol=0.02)
    np.testing.assert_allclose(rgb_to_lab(torch.tensor(rgb)), expected_lab, atol=0.02)
    np.testing.assert_allclose(255 * lab_to_rgb(torch.tensor(expected_lab).float()), rgb, atol=0.2)
    lightness = gray_to_lightness(torch.tensor(to_gray(rgb)))
    np.testing.assert_allclose(lightness, expected_lab[..., 0], atol=0.3)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_every_gray_level_round_trips(dtype):
    ramp = np.arange(np.iinfo(dtype).max + 1, dtype=dtype).reshape(16, -1)
    assert np.array_equal(to_gray(np.dstack([ramp] * 3)), ramp)
    composed = compose_rgb(ramp, resize_lightness(ramp, 32, 16), np.zeros((4, 4, 2), np.float32))
    assert np.abs(composed.astype(int) - ramp[..., None]).max() <= (dtype == np.uint16)


@given(RGB_IMAGES)
def test_colorfulness_matches_reference_formula(rgb):
    r, g, b = np.moveaxis(rgb.astype(float), -1, 0)
    rg, yb = np.abs(r - g), np.abs((r + g) / 2 - b)
    expected = np.hypot(rg.std(), yb.std()) + 0.3 * np.hypot(rg.mean(), yb.mean())
    assert compute_colorfulness(rgb) == pytest.approx(expected, abs=1e-4)


@given(st.lists(RGB_IMAGES, min_size=1, max_size=4))
def test_histograms_are_additive_and_count_each_pixel_once(photos):
    combined, separate = create_histogram(), []
    for rgb in photos:
        add_to_histogram(combined, rgb)
        separate.append(create_histogram())
        add_to_histogram(separate[-1], rgb)
    assert np.array_equal(combined, sum(separate))
    assert count_tokens(combined).sum() == sum(rgb.size // 3 for rgb in photos)


def test_token_counts_match_numpy():
    rgb, histogram = np.asarray(create_photo(1, 200, 150)), create_histogram()
    add_to_histogram(histogram, rgb)
    lab = rgb2lab(rgb).reshape(-1, 3)
    bands = np.minimum(lab[:, 0] // 25, 3).astype(int)
    nearest = np.linalg.norm(lab[:, None, 1:] - TOKEN_AB, axis=2).argmin(axis=1)
    expected = np.zeros((4, 313), int)
    np.add.at(expected, (bands, nearest), 1)
    # Only pixels within rounding error of a bin boundary may differ.
    assert np.abs(count_tokens(histogram) - expected).sum() < 0.005 * len(lab)


@given(arrays(np.int64, (4, 313), elements=st.integers(0, 10_000)), st.floats(0.5, 1))
def test_masks_are_minimal_for_coverage(counts, coverage):
    counts[0, 0] += 1
    prior = ColorPrior.from_counts(counts, coverage, 0.5)
    for band, mask in zip(counts, prior.get_mask_table(), strict=True):
        assert band[mask].sum() >= coverage * band.sum()
        assert band[mask].sum() - band[mask].min() < coverage * band.sum() or not band.any()
    assert np.dot(prior.probabilities, prior.class_weights) == pytest.approx(1)


@given(st.floats(-128, 128), st.floats(-128, 128))
def test_compose_preserves_lightness_for_any_chroma(a, b):
    gray = np.arange(256, dtype=np.uint8).reshape(16, 16)
    rgb = compose_rgb(gray, resize_lightness(gray, 32, 16), np.full((4, 4, 2), (a, b), np.float32))
    error = np.abs(rgb2lab(rgb)[..., 0] - rgb2lab(np.dstack([gray] * 3))[..., 0])
    assert error.max() < 0.4
    assert rgb[0, 0].tolist() == [0, 0, 0]
    assert rgb[-1, -1].tolist() == [255, 255, 255]


def test_compose_preserves_in_gamut_chroma():
    gray = np.full((40, 50), 130, np.uint8)
    rgb = compose_rgb(
        gray, resize_lightness(gray, 32, 16), np.full((4, 4, 2), (20, -30), np.float32)
    )
    np.testing.assert_allclose(rgb2lab(rgb)[..., 1:] - (20, -30), 0, atol=0.7)


def test_compose_aligns_chroma_with_lightness_edges():
    gray = np.full((1792, 1792), 90, np.uint8)
    gray[:, 900:] = 200
    ab = np.zeros((64, 64, 2), np.float32)
    ab[:, :32, 0] = 40  # bilinear upsampling would blur this edge over 28 pixels
    a = rgb2lab(compose_rgb(gray, resize_lightness(gray, 224, 14), ab)[900:901])[0, :, 1]
    assert 32 < a[:900].min() <= a[:900].max() < 42
    assert np.abs(a[900:]).max() < 4


@example(1, 143)
@given(st.integers(1, 60_000), st.integers(1, 60_000))
def test_working_size_preserves_aspect_ratio_with_bounded_area(height, width):
    rows, columns = compute_working_size(height, width, 224, 14)
    assert rows % 14 == columns % 14 == 0
    assert 0 < rows * columns <= 5 * 224**2 + 7 * min(rows, columns)  # rounds by half a patch
    if 1 / 50 < height / width < 50:
        assert rows / columns == pytest.approx(height / width, rel=0.1)
