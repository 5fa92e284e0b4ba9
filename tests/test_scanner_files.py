"""The size and tones of the files that scanners and libraries produce."""

import contextlib
import itertools
import struct

import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from photo_support import (
    build_box,
    convert_photo,
    decode_page,
    encode_tiff,
    encode_tiff_directories,
    insert_png_chunk,
    open_image,
)
from PIL import Image, ImageDraw
from skimage import data as sample_photos
from skimage.color import xyz2rgb
from support import encode_image

from ct2.errors import PhotoError
from ct2.images.read import Photo, convert_pil_image

GRAY = sample_photos.camera()[40:296:2, 100:420:2].copy()
RGB = sample_photos.astronaut()[:256:2, 100:420:2].copy()
RAMP = np.linspace(0, 1, 64 * 64).reshape(64, 64)
DNG_VERSION = (50706, "B", 4, (1, 4, 0, 0))


def assert_tones(data, expected, tolerance=1):
    """`expected` is from 0 to 1, and `tolerance` is in steps of the decoded type."""
    pixels = decode_page(data).pixels
    assert pixels.shape == expected.shape
    assert np.abs(pixels - expected * np.iinfo(pixels.dtype).max).max() <= tolerance


def encode_srgb(linear):
    return xyz2rgb(linear[..., None] * [0.950456, 1, 1.088754])[..., 1]


def resize_array(array, factor, method=Image.Resampling.LANCZOS):
    size = array.shape[1] // factor, array.shape[0] // factor
    return np.asarray(Image.fromarray(array).resize(size, method))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("flag", [{"subfiletype": 1}, {"extratags": [(255, "H", 1, 2)]}, {}])
def test_pyramid_is_one_page(order, flag):
    levels = [(RGB, {}), (resize_array(RGB, 2), flag), (RGB[::4, ::4], flag)]
    page = decode_page(encode_tiff_directories([levels[index] for index in order]))
    assert np.array_equal(page.pixels, RGB)


@pytest.mark.parametrize("method", list(Image.Resampling))
def test_unflagged_preview_is_recognized_with_any_filter(method):
    preview = np.dstack([resize_array(GRAY, 3, method)] * 3)
    data = encode_tiff_directories([(preview, {}), (GRAY * np.uint16(257), {})])
    assert_tones(data, GRAY / 255)


@pytest.mark.parametrize("factor", [3, 7])
def test_unflagged_level_with_a_partial_last_block_is_recognized(factor):
    for level in (GRAY[::factor, ::factor], np.asarray(Image.fromarray(GRAY).reduce(factor))):
        assert_tones(encode_tiff_directories([(GRAY, {}), (level, {})]), GRAY / 255)


@pytest.mark.parametrize("container", [{}, {"bigtiff": True}, {"byteorder": ">"}])
@pytest.mark.parametrize("compression", [None, "lzw"])
def test_full_image_in_subifd_inherits_description_and_orientation(container, compression):
    options = {"subifds": 1, "description": "Harbor", "extratags": [(274, "H", 1, 6)]}
    preview = np.zeros((12, 16), np.uint8), options | container
    page = decode_page(encode_tiff_directories([preview, (GRAY, {"compression": compression})]))
    assert np.array_equal(page.pixels, np.rot90(GRAY, -1))
    assert page.metadata.tags[270] == "Harbor"


@pytest.mark.parametrize("offset", [0, 8, 9, 20_000, 1 << 30])
def test_invalid_subifd_pointer_is_ignored(offset):
    data = encode_tiff(GRAY, extratags=[(331, "I", 1, offset)])
    assert_tones(data.replace(b"\x4b\x01\x04\0", b"\x4a\x01\x04\0"), GRAY / 255)


def draw_form(text):
    image = Image.fromarray(GRAY.copy())
    ImageDraw.Draw(image).text((90, 5), text, fill=0, font_size=24)
    return np.asarray(image)


@pytest.mark.parametrize(
    ("second", "options"),
    [
        (draw_form("12"), {}),
        (GRAY[::2, ::-2], {}),
        (resize_array(draw_form("47"), 2), {}),
        (np.full((64, 80), 255, np.uint8), {}),
        (draw_form("12")[::2, ::2], {"subfiletype": 2}),
        (draw_form("12")[::2, ::2], {"extratags": [(297, "H", 2, (1, 2))]}),
    ],
    ids=["duplicate", "other photo", "other entry", "blank", "flagged page", "numbered page"],
)
def test_real_pages_are_kept_and_their_previews_dropped(second, options):
    first, preview = draw_form("12"), (GRAY[::8, ::8], {"subfiletype": 1})
    data = encode_tiff_directories([preview, (first, {}), (second, options), preview])
    pages = list(Photo(data).iter_pages())
    assert [page.pixels.tobytes() for page in pages] == [first.tobytes(), second.tobytes()]


def test_transparency_mask_becomes_alpha():
    mask = GRAY > 100
    options = {"subfiletype": 4, "photometric": "mask"}
    page = decode_page(encode_tiff_directories([(RGB, {}), (mask, options)]))
    assert np.array_equal(page.pixels, RGB)
    assert np.array_equal(page.alpha, mask * 255)


@given(
    white_level=st.sampled_from([1, 255, 65535]),
    dtype=st.sampled_from(["f4", "f8"]),
    overshoot=st.floats(1, 1.3),
    outlier=st.sampled_from([-5, 3, 1000, np.inf, -np.inf, np.nan]),
)
def test_float_outliers_are_clipped(white_level, dtype, overshoot, outlier):
    values = (RAMP - 0.02) * overshoot
    values[5, :4] = outlier
    data = encode_tiff((values * white_level).astype(dtype))
    assert_tones(data, np.nan_to_num(values).clip(0, 1))


def test_half_float_does_not_overflow():
    assert_tones(encode_tiff(RAMP.astype("f2")), RAMP.astype("f2").astype(float))


@pytest.mark.parametrize("bits", [10, 12, 14])
@pytest.mark.parametrize("tag", [281, 341])
@pytest.mark.parametrize("exposure", [1, 0.2])
def test_tiff_is_scaled_by_its_declared_maximum(bits, tag, exposure):
    stored = (RAMP * exposure * (2**bits - 1)).astype(np.uint16)
    data = encode_tiff(stored, extratags=[(tag, "H", 1, 2**bits - 1)])
    assert_tones(data, stored / (2**bits - 1))
    assert np.array_equal(convert_pil_image(open_image(data)).pixels, decode_page(data).pixels)
    rgb = np.dstack([stored] * 3)
    assert_tones(
        encode_tiff(rgb, extratags=[(tag, "H", 3, [2**bits - 1] * 3)]), rgb / (2**bits - 1)
    )


@pytest.mark.parametrize(
    ("peak", "declared"), [(4000, None), (4000, 65535), (4000, 4000), (65535, 255), (65520, 4095)]
)
def test_16_bit_tiff_is_not_stretched(peak, declared):
    stored = (RAMP * peak).astype(np.uint16)
    tags = [(281, "H", 1, declared)] if declared else []
    assert_tones(encode_tiff(stored, extratags=tags), stored / 65535, 0.01)


@pytest.mark.parametrize("bits", [10, 12, 14])
@pytest.mark.parametrize("exposure", [1, 0.01])
@pytest.mark.parametrize("is_scaled", [True, False])
def test_png_significant_bits(bits, exposure, is_scaled):
    expected = np.rint(RAMP * exposure * (2**bits - 1)) / (2**bits - 1)
    stored = np.rint(expected * (65535 if is_scaled else 2**bits - 1)).astype(np.uint16)
    assert_tones(insert_png_chunk(imagecodecs.png_encode(stored), b"sBIT", bytes([bits])), expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("gamma", [1, 1 / 1.8, 0.35])
def test_png_gamma_is_converted_to_srgb(dtype, gamma):
    max_level = np.iinfo(dtype).max
    stored = (RAMP * max_level).astype(dtype)
    gamma_chunk = round(gamma * 100_000).to_bytes(4)
    data = insert_png_chunk(imagecodecs.png_encode(stored), b"gAMA", gamma_chunk)
    assert_tones(data, encode_srgb((stored / max_level) ** (1 / gamma)), 0.5 + max_level / 5000)
    assert_tones(insert_png_chunk(data, b"sRGB", b"\0"), stored / max_level, 0.01)


@pytest.mark.parametrize(
    ("gamma", "profile"), [(45455, None), (0, None), (100_000, imagecodecs.cms_profile("srgb"))]
)
def test_png_gamma_is_ignored(gamma, profile):
    data = encode_image(Image.fromarray(RGB), "PNG", icc_profile=profile)
    assert_tones(insert_png_chunk(data, b"gAMA", gamma.to_bytes(4)), RGB / 255, 0.01)


@given(
    maxval=st.integers(1, 300) | st.integers(1, 65535) | st.sampled_from([255, 65535]),
    magic=st.sampled_from(["P2", "P3", "P5", "P6"]),
)
def test_netpbm_is_scaled_by_maxval(maxval, magic):
    shape = (4, 5) if magic in ("P2", "P5") else (4, 5, 3)
    stored = np.random.default_rng(maxval).integers(0, maxval + 1, shape)
    body = stored.astype("u1" if maxval < 256 else ">u2").tobytes()
    if magic in ("P2", "P3"):
        body = " # 12\n".join(" ".join(map(str, row.flat)) for row in stored).encode()
    data = f"{magic}\n# scanner\n5 4\n{maxval}\n".encode() + body
    assert_tones(data, stored / maxval, 0.501)
    assert decode_page(data).pixels.itemsize == (1 if maxval < 256 else 2)
    with pytest.raises(PhotoError, match="cut short"):
        decode_page(data[: -len(body) // 2])


JPEGS = [
    encode_image(Image.fromarray(pixels), **options)
    for pixels in (GRAY, RGB)
    for options in ({}, {"progressive": True}, {"restart_marker_rows": 1})
]


@pytest.mark.parametrize("data", JPEGS, ids=range(len(JPEGS)))
def test_jpeg_without_end_marker_is_decoded(data):
    for size in (-2, -1):
        page = decode_page(data[:size])
        assert np.array_equal(page.pixels, open_image(data))
        assert not page.verbatim
    # A cut at a marker leaves only whole scans or restart intervals.
    markers = [i for i in range(len(data) - 2) if data[i] == 0xFF and data[i + 1] >= 0xC0]
    for size in [*markers[1:], *(index + 2 for index in markers[1:])]:
        with pytest.raises(PhotoError):
            decode_page(data[:size])


@given(st.sampled_from(JPEGS), st.integers(5, 40) | st.integers(5, 2000))
def test_truncated_jpeg_raises(data, missing_count):
    with pytest.raises(PhotoError, match="cut short"):
        decode_page(data[:-missing_count])
    with pytest.raises(PhotoError, match="cut short"):
        decode_page(data[: len(data) // 2].ljust(len(data) * 2, b"\0"))


def encode_raw(image, first_tags=(DNG_VERSION,), **options):
    preview_options = {"subfiletype": 1, "subifds": 1, "extratags": list(first_tags)}
    return encode_tiff_directories([(RGB[::8, ::8], preview_options), (image, options)])


@pytest.mark.parametrize("channel_count", [1, 3])
def test_linear_dng_gives_its_full_image(channel_count):
    stored = np.rint(200 + RAMP * 3800).astype(np.uint16)
    expected = encode_srgb((stored - 200) / 3800)
    options = {
        "photometric": 34892,
        "extratags": [(50714, "2I", 1, (400, 2)), (50717, "H", 1, 4000)],
    }
    if channel_count == 3:
        stored, expected = np.dstack([stored] * 3), np.dstack([expected] * 3)
        options["planarconfig"] = "contig"
    assert_tones(encode_raw(stored, **options), expected, 10)


@pytest.mark.parametrize(
    "data",
    [
        encode_raw(GRAY, photometric="cfa"),
        encode_raw(GRAY, first_tags=(), photometric="cfa"),
        encode_raw(GRAY, [DNG_VERSION, (50728, "2I", 3, (1, 2, 1, 1, 2, 3))], photometric=34892),
        encode_tiff(RGB, subfiletype=1, extratags=[DNG_VERSION]),
        b"II*\0\x10\0\0\0CR\2\0" + bytes(100),
        b"IIRO" + bytes(100),
    ],
    ids=["mosaic DNG", "NEF", "white balance", "only a preview", "CR2", "ORF"],
)
def test_camera_raw_is_refused(data):
    with pytest.raises(PhotoError, match="camera raw"):
        Photo(data)


def test_preview_does_not_replace_a_truncated_image():
    for options in ({"subifds": 1}, {}):
        preview = RGB[::8, ::8], options | {"subfiletype": 1}
        data = encode_tiff_directories([preview, (RGB, {})])
        for size in range(1200, 2000, 20):
            with pytest.raises(PhotoError, match="cut short"):
                decode_page(data[:size])
    assert_tones(encode_tiff(RGB, subfiletype=1), RGB / 255)


CODECS = {
    "JPEG2000": (imagecodecs.jpeg2k_encode, imagecodecs.jpeg2k_decode, {}),
    "J2K": (imagecodecs.jpeg2k_encode, imagecodecs.jpeg2k_decode, {"codecformat": "j2k"}),
    "JPEGXL": (imagecodecs.jpegxl_encode, imagecodecs.jpegxl_decode, {"effort": 1}),
}


@given(
    format=st.sampled_from(list(CODECS)),
    bits=st.sampled_from([4, 8, 10, 12, 16]),
    channel_count=st.integers(1, 4),
    size=st.tuples(st.integers(1, 40), st.integers(1, 40)),
)
def test_jpeg_2000_and_xl_round_trip_losslessly(format, bits, channel_count, size):
    encode, decode, options = CODECS[format]
    dtype, shape = np.uint8 if bits <= 8 else np.uint16, (*size, channel_count)
    stored = np.random.default_rng(0).integers(0, 2**bits, shape).astype(dtype)
    data = encode(stored[..., 0] if channel_count == 1 else stored, bitspersample=bits, **options)
    assert Photo(data).format == format
    channels = {1: [0, 0, 0], 2: [0, 0, 0, 1]}.get(channel_count, range(channel_count))
    expected = stored[..., channels] / (2**bits - 1) * np.iinfo(dtype).max
    assert np.abs(decode(convert_photo(data, format)) - expected).max() <= 0.501


@pytest.mark.parametrize("format", CODECS)
def test_lossy_source_gives_lossy_output(format):
    encode, decode, options = CODECS[format]
    data = encode(RGB, 40, **options)
    output = convert_photo(data, format)
    assert 0 < np.abs(decode(output).astype(int) - decode(data)).mean() < 3
    with pytest.raises(PhotoError, match="cut short"):
        decode_page(data[: len(data) * 2 // 3])


@pytest.mark.parametrize("format", ["JPEG2000", "JPEGXL"])
def test_jpeg_2000_and_xl_profiles_are_applied(format):
    encode, _, options = CODECS[format]
    stored, profile = (RAMP * 65535).astype(np.uint16), imagecodecs.cms_profile("gray", gamma=1.0)
    pixels = decode_page(encode(stored, iccprofile=profile, **options)).pixels
    assert np.abs(pixels / 65535 - encode_srgb(RAMP)).mean() < 0.002


def test_signed_jpeg_2000_is_offset():
    stored = np.rint(RAMP * 4095 - 2048).astype(np.int16)
    assert_tones(imagecodecs.jpeg2k_encode(stored, bitspersample=12), (stored + 2048) / 4095)


def test_jpeg_xl_orientation_and_compressed_boxes_are_read():
    exif = Image.Exif()
    exif.update({274: 6, 270: "Harbor"})
    jpeg = encode_image(Image.fromarray(RGB), exif=exif)
    page = decode_page(imagecodecs.jpegxl_encode_jpeg(jpeg))
    assert np.abs(page.pixels - np.rot90(open_image(jpeg), -1).astype(int)).mean() < 2
    assert (page.metadata.tags[270], page.metadata.lossless) == ("Harbor", False)
    box = build_box(b"brob", b"xml " + imagecodecs.brotli_encode(b"<x/>"))
    data = imagecodecs.jpegxl_encode(RGB, usecontainer=True) + box
    assert decode_page(data).metadata.xmp == b"<x/>"


def test_every_jpeg_xl_frame_is_kept():
    frames = np.stack([RGB, RGB[::-1]])
    output = convert_photo(imagecodecs.jpegxl_encode(frames, effort=1), "JPEGXL")
    assert np.array_equal(imagecodecs.jpegxl_decode(output), frames)


def test_oversized_jpeg_2000_is_rejected_from_its_header():
    data = bytearray(imagecodecs.jpeg2k_encode(GRAY, codecformat="j2k"))
    struct.pack_into(">2I8x2I", data, 8, *[20_000] * 4)  # the image size and the tile size
    with pytest.raises(PhotoError, match="300 megapixels"):
        Photo(bytes(data))


def test_oversized_jpeg_xl_is_rejected_from_its_header(monkeypatch):
    monkeypatch.setattr("ct2.images.formats.MAX_PAGE_PIXELS", GRAY.size - 1)
    with pytest.raises(PhotoError, match="too large"):
        Photo(imagecodecs.jpegxl_encode(GRAY))


SMALL = RGB[:16, :24].copy()
VALID_FILES = [
    encode_tiff_directories([(SMALL[::2, ::2], {"subifds": 1}), (SMALL, {}), (SMALL, {})]),
    encode_raw(SMALL[..., 0], photometric=34892),
    *(convert_photo(encode_tiff(SMALL), name) for name in ("JPEG2000", "JPEGXL", "GIF", "JPEG")),
]


@pytest.mark.parametrize("data", VALID_FILES, ids=range(len(VALID_FILES)))
@given(position=st.floats(0, 1, exclude_max=True), value=st.integers(0, 255))
def test_corrupt_file_converts_or_raises_photo_error(data, position, value):
    corrupt = bytearray(data)
    corrupt[int(position * len(data))] = value
    with contextlib.suppress(PhotoError):
        convert_photo(bytes(corrupt), "TIFF")
