"""Training crops, simulated old prints, and the measure of toned photos."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageOps
from scipy.stats import circvar
from skimage.color import lab2rgb
from skimage.util import img_as_ubyte
from support import create_photo

from ct2.color.lab import to_gray
from ct2.color.variation import TONED_VARIATION, compute_color_variation, compute_hue_spread
from ct2.data.augment import sample_view
from ct2.data.damage import simulate_old_print
from ct2.data.sampler import Sampler

SIDES, SEEDS = st.integers(1, 90), st.integers(0, 999)


@given(SIDES, SIDES, st.sampled_from([(32, 32), (16, 64), (48, 32)]), SEEDS)
def test_a_view_of_any_photo_has_the_shape_and_its_gray_matches(width, height, shape, seed):
    photo = np.asarray(create_photo(0, width, height))
    rgb, gray = sample_view(photo, shape, 0.2, 0, np.random.default_rng(seed))
    assert rgb.shape == (*shape, 3)
    assert np.array_equal(gray, to_gray(rgb))


@given(st.integers(32, 90), st.integers(32, 90), SEEDS)
def test_an_old_print_is_repeatable_and_still_shows_the_photo(width, height, seed):
    rgb = np.asarray(create_photo(0, width, height))
    gray, again = (simulate_old_print(rgb, np.random.default_rng(seed)) for _ in range(2))
    assert gray.dtype == np.uint8 and np.array_equal(gray, again)
    assert 0.6 < np.corrcoef(gray.ravel(), to_gray(rgb).ravel())[0, 1] < 0.9999


@pytest.mark.parametrize(
    ("max_aspect", "expected"), [(1, {(224, 224)}), (4 / 3, {(224, 224), (196, 266), (266, 196)})]
)
def test_the_steps_mix_the_shapes_that_inference_uses(max_aspect, expected):
    sampler = Sampler(
        None, pa.table({}), 0, 4, 224, 8, 0.2, 0, None, max_aspect=max_aspect, patch_size=14
    )
    assert set(map(sampler.get_shape, range(30))) == expected


def test_a_strongly_toned_print_has_no_color_variation_and_a_color_photo_has():
    photo = create_photo(0)
    sepia = ImageOps.colorize(photo.convert("L"), "#201000", "#fff0c0", mid="#b06020")
    toned, colored = (compute_color_variation(np.asarray(image)) for image in (sepia, photo))
    assert toned < TONED_VARIATION < colored


@given(st.floats(0, 2 * np.pi), st.floats(0.2, np.pi))
def test_the_hue_spread_of_two_hues_is_their_angular_deviation(hue, angle):
    hues = np.where(np.arange(64) < 32, hue, hue + angle) * np.ones((64, 1))
    lab = np.dstack([np.full((64, 64), 60), 30 * np.cos(hues), 30 * np.sin(hues)])
    expected = np.degrees(np.sqrt(2 * circvar(hues)))
    assert compute_hue_spread(img_as_ubyte(lab2rgb(lab))) == pytest.approx(expected, abs=1)
