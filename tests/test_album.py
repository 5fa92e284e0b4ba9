"""Album pages, contact sheets and mounted prints."""

import cv2
import numpy as np
import pytest
import skimage.data
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import create_photo

from ct2 import Colorizer
from ct2.color.lab import to_lab
from ct2.images.album import find_prints


def create_print(seed, width, height):
    """Returns a gray photo whose tones all differ from a black or white page's."""
    gray = np.asarray(create_photo(seed, width, height).convert("L"))
    return (45 + gray * 0.63).astype(np.uint8)


def create_page(level, row_count=2, column_count=2, size=(200, 150), gap=30):
    """Returns the page, and each print's rows and columns."""
    (width, height), boxes = size, []
    shape = row_count * (height + gap) + gap, column_count * (width + gap) + gap
    page = np.full(shape, level, np.uint8)
    for index, (row, column) in enumerate(np.ndindex(row_count, column_count)):
        top, left = gap + row * (height + gap), gap + column * (width + gap)
        boxes.append(np.s_[top : top + height, left : left + width])
        page[boxes[-1]] = create_print(index, width, height)
    return page, boxes


def assert_boxes_match(regions, boxes, tolerance):
    actual, expected = (
        np.array([(box[0].start, box[0].stop, box[1].start, box[1].stop) for box in group])
        for group in (regions, boxes)
    )
    assert len(actual) == len(expected)
    assert np.abs(actual[:, None] - expected).max(axis=2).min(axis=0).max() <= tolerance


@settings(max_examples=15)
@given(
    st.sampled_from([0, 20, 230, 255]), st.integers(1, 6), st.integers(1, 6), st.integers(14, 40)
)
def test_every_print_of_a_grid_is_found(level, row_count, column_count, gap):
    page, boxes = create_page(level, row_count, column_count, (150, 100), gap)
    assert_boxes_match(find_prints(page), boxes, tolerance=3)


def test_a_16_bit_page_with_writing_and_uneven_light_gives_the_same_prints():
    page, boxes = create_page(240, gap=40)
    cv2.putText(page, "Summer 1923", (60, 215), cv2.FONT_HERSHEY_SIMPLEX, 0.6, 30)
    page = (page * np.linspace(230, 257, page.shape[1])).astype(np.uint16)
    assert_boxes_match(find_prints(page), boxes, tolerance=2)


def test_a_print_is_found_within_its_own_border_and_a_mount():
    page = np.pad(
        np.pad(create_print(0, 400, 300), 25, constant_values=245), 50, constant_values=10
    )
    assert_boxes_match(find_prints(page), [np.s_[75:375, 75:475]], tolerance=2)


def test_the_mask_of_a_rotated_print_follows_its_edges():
    def rotate_image(image):
        return np.asarray(Image.fromarray(np.pad(image, 50)).rotate(8))

    [region] = find_prints(rotate_image(create_print(0, 400, 300)))
    expected = rotate_image(np.ones((300, 400), np.uint8))[region.rows, region.columns] > 0
    assert (region.draw_mask() == expected).mean() > 0.98


@pytest.mark.parametrize(
    "name", ["astronaut", "camera", "coins", "rocket", "brick", "clock", "moon", "horse"]
)
def test_an_ordinary_photo_is_not_split(name):
    assert (
        find_prints(np.asarray(Image.fromarray(getattr(skimage.data, name)()).convert("L"))) == []
    )


def test_the_ground_below_a_plain_sky_is_not_a_print():
    landscape = np.full((400, 600), 235, np.uint8)
    landscape[100:] = 90 + 20 * ((np.indices((300, 600)) // 2).sum(axis=0) % 2)  # fine gravel
    assert find_prints(landscape) == []


def test_a_window_or_a_frame_is_not_a_print():
    wall = np.full((400, 600), 200, np.uint8)
    wall[120:280, 100:220], wall[120:280, 380:500] = (create_print(i, 120, 160) for i in range(2))
    room = create_print(1, 600, 400)
    room[50:350, 100:500] = np.pad(create_print(0, 360, 260), 20, constant_values=255)
    assert find_prints(wall) == find_prints(room) == []


@given(st.integers(1, 70), st.integers(1, 70), st.integers(0, 255))
def test_a_uniform_image_of_any_size_has_no_prints(width, height, level):
    assert find_prints(np.full((height, width), level, np.uint8)) == []


def test_each_print_gets_its_own_colors_and_the_page_stays_neutral():
    colorizer, (page, boxes) = Colorizer.load(), create_page(255, 1, 2)

    def predict_ab(gray, **options):
        return to_lab(np.asarray(colorizer(Image.fromarray(gray), **options)))[..., 1:]

    split, whole = predict_ab(page), predict_ab(page, whole_image=True)
    for box in boxes:
        alone = predict_ab(page[box])
        assert np.abs(split[box] - alone).mean() < 0.1 * np.abs(alone).mean()
        assert np.abs(whole[box] - alone).mean() > 0.1 * np.abs(alone).mean()
    assert np.abs(split[page == 255]).max() < 0.01
