"""A batch passes color photos through, colorizes toned prints, and marks what it colorized."""

import numpy as np
import pytest
import skimage.data
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, ImageSequence
from support import create_photo, read_files

from ct2.images.color_detection import has_real_colors
from ct2.images.page import Page
from ct2.models.references import resolve_model

MARK = b"digitalsourcetype/compositeWithTrainedAlgorithmicMedia"
TONES = {
    "sepia": ("#2b1708", "#a5754a", "#f5e6c4"),
    "yellowed": ("#1a1a10", "#8f8858", "#eee2a0"),
    "purple": ("#25081f", "#8a5a78", "#f3ebe0"),
    "cyanotype": ("#06204a", "#3a74a8", "#eef2ee"),
}


def create_print(seed, tone="sepia"):
    shadow, middle, highlight = TONES[tone]
    return ImageOps.colorize(create_photo(seed).convert("L"), shadow, highlight, middle)


@pytest.mark.parametrize("name", ["astronaut", "coffee", "rocket", "colorwheel"])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
def test_a_color_photo_has_real_colors(name, scale):
    assert has_real_colors(Page(getattr(skimage.data, name)() * scale))


@given(st.integers(0, 99), st.sampled_from(sorted(TONES)), st.booleans())
def test_a_toned_print_has_no_real_colors(seed, tone, is_mounted):
    image = create_print(seed, tone)
    image = ImageOps.expand(image, 10, "#3a7a40") if is_mounted else image
    assert not has_real_colors(Page(np.asarray(image)))


@given(st.integers(0, 99), st.floats(0, 1), st.floats(0, 1))
def test_a_stained_print_has_no_real_colors(seed, x, y):
    rows, columns = np.mgrid[0:1:72j, 0:1:96j]
    stain = np.exp(-((rows - y) ** 2 + (columns - x) ** 2) / 0.2**2)[..., None]
    pixels = np.asarray(create_print(seed)) * (1 - stain * [0.05, 0.15, 0.3])
    assert not has_real_colors(Page(pixels.astype(np.uint8)))


@given(st.integers(1, 500), st.integers(1, 500))
def test_colors_under_transparency_do_not_count_at_any_size(height, width):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    assert not has_real_colors(Page(pixels, np.zeros((height, width), np.uint8)))


@pytest.fixture
def colorize(run_cli, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    create_photo().save("in/color.jpg")
    create_print(1).save("in/sepia.jpg")
    return lambda command: run_cli("colorize", *command.split(), "--model", tiny_model)


def test_a_color_photo_is_copied_and_a_print_is_colorized_and_marked(
    colorize, tmp_path, tiny_model
):
    assert "1 new, 0 replaced, 0 unchanged, 1 kept" in colorize("in -o out")
    assert "0 new, 0 replaced, 1 unchanged, 1 kept" in colorize("in -o out")
    outputs = read_files(tmp_path / "out")
    assert outputs["color.jpg"] == (tmp_path / "in/color.jpg").read_bytes()
    xmp = Image.open("out/sepia.jpg").info["xmp"]
    assert MARK in xmp
    assert resolve_model(tiny_model).spec.digest.encode() in xmp


@pytest.mark.parametrize("command", ["in -o out --recolor", "in/color.jpg -o out/color.jpg"])
def test_a_color_photo_is_colorized_on_request_and_stays_so(colorize, command):
    colorize("in -o out")
    assert "1 replaced" in colorize(command)
    assert "2 unchanged" in colorize("in -o out")
    assert MARK in Image.open("out/color.jpg").info["xmp"]


def test_a_color_photo_is_converted_to_another_format_without_the_mark(colorize, tmp_path):
    assert "1 kept" in colorize("in -o out --format png --compare")
    assert np.array_equal(Image.open("out/color.png"), Image.open("in/color.jpg"))
    assert MARK not in (tmp_path / "out/color.png").read_bytes()


def test_each_page_is_kept_or_colorized_on_its_own(colorize, tmp_path):
    pages = [create_photo(0), create_print(1), create_photo(3)]
    pages[0].save("in/mixed.tif", save_all=True, append_images=pages[1:])
    pages[0].save("in/color.tif", save_all=True, append_images=pages[2:])
    assert "2 new, 0 replaced, 0 unchanged, 2 kept" in colorize("in -o out")
    assert (tmp_path / "out/color.tif").read_bytes() == (tmp_path / "in/color.tif").read_bytes()
    actual = [np.array(page) for page in ImageSequence.Iterator(Image.open("out/mixed.tif"))]
    assert list(map(np.array_equal, actual, pages, strict=True)) == [True, False, True]
