"""Colorizing single photos across formats, bit depths, orientations and metadata."""

import io
import struct
import zlib

import cv2
import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from photo_support import encode_tiff
from PIL import Image, ImageOps, IptcImagePlugin, PngImagePlugin
from skimage.color import rgb2lab
from support import create_photo, encode_image

from ct2 import Colorizer, CT2Error
from ct2.images.read import Photo

GRAY = create_photo().convert("L")
GRAY_16 = np.asarray(GRAY).astype(np.uint16) * 257
RGB_16 = np.dstack([GRAY_16] * 3)
ALPHA = np.broadcast_to(np.linspace(0, 255, 96).astype(np.uint8), (72, 96)).copy()


def encode_heif(array, mode):
    buffer = io.BytesIO()
    pillow_heif.from_bytes(mode, (96, 72), array.tobytes()).save(buffer, quality=95)
    return buffer.getvalue()


def encode_oriented(format, orientation=6):
    exif = Image.Exif()
    exif[274] = orientation
    inverse = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}[orientation]
    return (
        encode_image(GRAY.transpose(inverse), format, exif=exif.tobytes(), quality=98)
        if format != "TIFF"
        else (encode_image(GRAY.transpose(inverse), format, exif=exif))
    )


LINEAR_GRAY_PROFILE = imagecodecs.cms_profile("gray", gamma=1.0)
LINEAR = np.where(
    GRAY_16 > 2651, ((GRAY_16 / 65535 + 0.055) / 1.055) ** 2.4, GRAY_16 / 65535 / 12.92
)
ENCODINGS = {
    "gray.png": encode_image(GRAY, "PNG"),
    "rgb.png": encode_image(GRAY.convert("RGB"), "PNG"),
    "palette.png": encode_image(GRAY.convert("P"), "PNG"),
    "16-bit.png": imagecodecs.png_encode(GRAY_16),
    "16-bit-rgb.png": imagecodecs.png_encode(RGB_16),
    "wrong-profile.png": encode_image(GRAY.convert("RGB"), "PNG", icc_profile=LINEAR_GRAY_PROFILE),
    "png-named.JPEG": encode_image(GRAY, "PNG"),
    "写真 1.jpg": encode_image(GRAY, quality=98),
    "progressive.jpg": encode_image(GRAY.convert("RGB"), quality=98, progressive=True),
    "cmyk.jpg": encode_image(GRAY.convert("CMYK"), quality=98),
    "broken-exif.jpg": encode_image(GRAY, quality=98, exif=b"Exif\0\0II*\0\xff\xff\xff\x7f junk"),
    "broken-profile.jpg": encode_image(
        GRAY, quality=98, icc_profile=b"x" * 16 + b"GRAY" + b"x" * 200
    ),
    "rotated.jpg": encode_oriented("JPEG"),
    "rotated.tif": encode_oriented("TIFF"),
    "rotated.webp": encode_oriented("WEBP"),
    "rotated.avif": encode_oriented("AVIF"),
    "rotated.heic": encode_oriented("HEIF"),
    "lzw.tif": encode_image(GRAY, "TIFF", compression="tiff_lzw"),
    "big-endian.tif": encode_tiff(GRAY_16, byteorder=">"),
    "white-is-zero.tif": encode_tiff(~GRAY_16, photometric="miniswhite"),
    "twelve-bits.tif": encode_tiff(GRAY_16 >> 4, bitspersample=12),
    "float.tif": encode_tiff((GRAY_16 / 65535).astype(np.float32)),
    "planar.tif": encode_tiff(np.stack([GRAY_16] * 3), photometric="rgb", planarconfig="separate"),
    "bigtiff.tif": encode_tiff(RGB_16, bigtiff=True, tile=(32, 32), compression="zlib"),
    "16-bit-rotated.tif": encode_tiff(np.rot90(GRAY_16), extratags=[(274, "H", 1, 6)]),
    "linear-profile.tif": encode_tiff(
        np.rint(LINEAR * 65535).astype(np.uint16), iccprofile=LINEAR_GRAY_PROFILE
    ),
    "lossless.webp": encode_image(GRAY, "WEBP", lossless=True),
    "gray.bmp": encode_image(GRAY, "BMP"),
    "gray.gif": encode_image(GRAY, "GIF"),
    "16-bit.heic": encode_heif(RGB_16, "RGB;16"),
    "16-bit.avif": imagecodecs.avif_encode(RGB_16 >> 6, 100, bitspersample=10),
    "16-bit.jp2": imagecodecs.jpeg2k_encode(GRAY_16),
    "codestream.j2k": encode_image(GRAY, "JPEG2000", no_jp2=True),
    "16-bit.jxl": imagecodecs.jpegxl_encode(GRAY_16),
    "no-end-marker.jpg": encode_image(GRAY, quality=98)[:-2],
    "16-bit.pgm": cv2.imencode(".pgm", GRAY_16)[1].tobytes(),
    "16-bit.ppm": cv2.imencode(".ppm", RGB_16)[1].tobytes(),
}


@pytest.fixture(scope="module")
def colorizer(tiny_model):
    return Colorizer.load(tiny_model)


@pytest.fixture
def colorize(run_cli, tiny_model, tmp_path):
    def run_colorize(name, data, *flags, output_name=None, status=0):
        (tmp_path / name).write_bytes(data)
        destination = tmp_path / "out" / (output_name or "")
        target = destination if output_name else f"{destination}/"
        text = run_cli(
            "colorize", tmp_path / name, "-o", target, "--model", tiny_model, *flags, status=status
        )
        return text if status else destination / ("" if output_name else name)

    return run_colorize


@pytest.mark.parametrize("name", ENCODINGS)
def test_every_encoding_gives_the_same_colors(colorizer, colorize, name):
    expected = rgb2lab(colorizer(GRAY))
    assert np.abs(expected[..., 1:]).mean() > 5
    assert np.abs(rgb2lab(colorizer(ENCODINGS[name])) - expected).mean() < 0.7
    source, output = Photo(ENCODINGS[name]), Photo(colorize(name, ENCODINGS[name]).read_bytes())
    page = next(output.iter_pages())
    assert (output.format, page.pixels.dtype) == (
        source.format,
        next(source.iter_pages()).pixels.dtype,
    )
    assert np.abs(rgb2lab(page.pixels) - expected).mean() < 2


@pytest.mark.parametrize("orientation", range(2, 9))
def test_each_orientation_is_applied_once(colorize, orientation):
    data = encode_oriented("PNG", orientation)
    assert ImageOps.exif_transpose(Image.open(io.BytesIO(data))).tobytes() == GRAY.tobytes()
    result = Image.open(colorize("a.png", data))
    assert result.getexif().get(274, 1) == 1
    assert np.abs(rgb2lab(result)[..., 0] - rgb2lab(GRAY.convert("RGB"))[..., 0]).max() < 0.5


@pytest.mark.parametrize("size", [(1, 1), (2, 700), (900, 3), (333, 251)])
def test_size_and_lightness_are_preserved(colorizer, size):
    sepia = ImageOps.colorize(GRAY.resize(size), "#2b1500", "#ffeecc")
    result = colorizer(sepia, saturation=3)
    assert (result.size, result.mode) == (size, "RGB")
    assert np.abs(rgb2lab(result)[..., 0] - rgb2lab(sepia)[..., 0]).mean() < 0.3


@pytest.mark.parametrize(
    ("name", "decode"), [("a.tif", tifffile.imread), ("a.png", imagecodecs.imread)]
)
def test_16_bit_lightness_and_alpha_are_preserved(colorize, name, decode):
    ramp = np.linspace(9000, 50000, 600 * 500).astype(np.uint16).reshape(600, 500)
    samples = np.dstack([ramp, ramp[::-1]])
    options = {"photometric": "minisblack", "extrasamples": ["unassalpha"], "compression": "zlib"}
    data = encode_tiff(samples, **options) if name == "a.tif" else imagecodecs.png_encode(samples)
    result = decode(colorize(name, data))
    assert np.array_equal(result[..., 3], ramp[::-1])
    assert (
        np.abs(rgb2lab(result[..., :3])[..., 0] - rgb2lab(np.dstack([ramp] * 3))[..., 0]).max()
        < 0.01
    )


@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "avif", "heic", "bmp"])
def test_alpha_is_preserved(colorize, suffix):
    data = encode_image(Image.merge("LA", [GRAY, Image.fromarray(ALPHA)]), "PNG")
    result = Image.open(colorize("a.png", data, output_name=f"b.{suffix}"))
    assert np.abs(np.asarray(result.getchannel("A")).astype(int) - ALPHA).max() <= 3


@pytest.mark.parametrize("is_16_bit", [False, True])
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif", "heic"])
def test_metadata_is_preserved_in_every_format(colorize, suffix, is_16_bit):
    exif = Image.Exif()
    exif.update({270: "Harbor, 1936", 33432: "© Archive".encode(), 274: 6})
    exif.update({0x8769: {36867: "1936:03:01 12:00:00"}, 0x8825: {1: "N"}})
    info = PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="6">box 12</x>')
    source = Image.fromarray(GRAY_16) if is_16_bit else GRAY
    data = encode_image(source, "PNG", exif=exif, dpi=(300, 600), pnginfo=info)
    result = Image.open(colorize("a.png", data, output_name=f"b.{suffix}"))
    tags = result.getexif()
    assert result.size == (72, 96)
    assert (tags[270], tags[33432].encode("latin-1").decode()) == ("Harbor, 1936", "© Archive")
    assert tags.get_ifd(0x8769)[36867] == "1936:03:01 12:00:00"
    assert tags.get_ifd(0x8825)[1] == "N"
    assert tags.get(274, 1) == 1
    assert result.info.get("dpi", (tags[282], tags[283])) == pytest.approx((600, 300), abs=0.1)
    assert b"box 12" in result.info["xmp"]
    assert b'Orientation="6"' not in result.info["xmp"]


def test_iptc_comments_and_text_chunks_are_preserved(colorize):
    record = b"\x1c\x02\x78\x00\x06Harbor"
    block = b"Photoshop 3.0\x008BIM\x04\x04\0\0" + struct.pack(">I", len(record)) + record + b"\0"
    data = encode_image(
        GRAY, comment="negative 7", extra=b"\xff\xed" + struct.pack(">H", len(block) + 2) + block
    )
    for name in ("b.jpg", "b.tif"):
        assert (
            IptcImagePlugin.getiptcinfo(Image.open(colorize("a.jpg", data, output_name=name)))[
                2, 120
            ]
            == b"Harbor"
        )
    round_tripped = Image.open(
        colorize(
            "c.tif", colorize("a.jpg", data, output_name="b.tif").read_bytes(), output_name="d.jpg"
        )
    )
    assert IptcImagePlugin.getiptcinfo(round_tripped)[2, 120] == b"Harbor"
    assert Image.open(colorize("a.jpg", data)).info["comment"] == b"negative 7"
    info = PngImagePlugin.PngInfo()
    info.add_text("Title", "港")
    assert (
        Image.open(colorize("a.png", encode_image(GRAY, "PNG", pnginfo=info))).text["Title"] == "港"
    )


def test_wide_gamut_profile_is_converted_to_srgb():
    adobe_rgb = imagecodecs.cms_profile("adobergb")
    stored = imagecodecs.cms_transform(
        np.asarray(create_photo()),
        imagecodecs.cms_profile("srgb"),
        adobe_rgb,
        colorspace="rgb",
        outcolorspace="rgb",
    )
    page = next(
        Photo(encode_image(Image.fromarray(stored), "PNG", icc_profile=adobe_rgb)).iter_pages()
    )
    assert np.abs(stored.astype(int) - create_photo()).mean() > 3
    assert np.abs(page.pixels.astype(int) - create_photo()).mean() < 1


@pytest.mark.parametrize("format", ["TIFF", "GIF", "PNG", "WEBP", "HEIF", "AVIF"])
def test_every_page_is_colorized(colorize, colorizer, format):
    pages = [create_photo(seed).convert("L") for seed in range(3)]
    data = encode_image(
        pages[0], format, save_all=True, append_images=pages[1:], duration=[50, 70, 90]
    )
    name = f"pages.{format.lower()}"
    result = Image.open(colorize(name, data))
    assert result.n_frames == 3
    for index, page in enumerate(pages):
        result.seek(index)
        assert np.abs(rgb2lab(result.convert("RGB")) - rgb2lab(colorizer(page))).mean() < 3
    assert result.info.get("duration", 90) == 90
    assert "3 pages" in colorize(name, data, output_name="one.jpg", status=1)
    with pytest.raises(CT2Error, match="3 pages"):
        colorizer(data)


def test_oversized_photo_is_rejected_from_its_header(colorize):
    png = encode_image(GRAY, "PNG")
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + png[24:29]
    data = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    assert "the limit is 300 megapixels" in colorize("huge.png", data, status=1)


@pytest.mark.parametrize(
    "name",
    [
        "写真 1.jpg",
        "gray.png",
        "16-bit.png",
        "lzw.tif",
        "big-endian.tif",
        "lossless.webp",
        "gray.gif",
        "16-bit.heic",
        "16-bit.avif",
    ],
)
def test_truncated_file_raises(colorizer, name):
    with pytest.raises(CT2Error, match=r"cut short|not a photo"):
        colorizer(ENCODINGS[name][: len(ENCODINGS[name]) * 2 // 3])


def test_saturation_size_and_compare_options_take_effect(colorizer):
    def measure_chroma(**options):
        return np.linalg.norm(rgb2lab(colorizer(GRAY, **options))[..., 1:], axis=2).mean()

    assert measure_chroma(saturation=0) < 0.01 < measure_chroma(saturation=0.3) < measure_chroma()
    assert colorizer(GRAY, size=128).tobytes() != colorizer(GRAY).tobytes()
    comparison = np.asarray(colorizer(GRAY, compare=True))
    assert np.array_equal(comparison, np.hstack([GRAY.convert("RGB"), colorizer(GRAY)]))
    with pytest.raises(CT2Error, match="saturation"):
        colorizer(GRAY, saturation=float("nan"))
