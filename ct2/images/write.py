"""Encodes RGB pages in any supported format, preserving bit depth, alpha and metadata."""

import io
import struct
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, BinaryIO

import cv2
import imagecodecs
import numpy as np
import pillow_heif
from PIL import Image

from ct2.errors import PhotoError
from ct2.images.avif import set_avif_play_count
from ct2.images.exif import encode_exif
from ct2.images.gif import insert_gif_xmp
from ct2.images.jpeg2000 import write_jpeg2000
from ct2.images.jpeg_segments import build_segment_options, join_frames, replace_metadata
from ct2.images.jpegxl import write_jpegxl
from ct2.images.page import Metadata, Page, to_8_bits
from ct2.images.png import build_text_chunks
from ct2.images.profiles import get_srgb_profile
from ct2.images.provenance import is_colorized
from ct2.images.tiff_writer import write_tiff
from ct2.images.xmp_export import export_to_xmp

_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
_OPAQUE_FORMATS = ("JPEG", "PPM")
_MAX_SIDE = {"JPEG": 65_500, "WEBP": 16_383, "GIF": 65_535}
_MAX_LOOP = 65_535


def check_page_count(count: int, source: str, target: str) -> None:
    """Raises PhotoError if format `target` cannot store the `count` pages of a `source` file."""
    fits = target in (source, "TIFF", "HEIF") or {source, target}.issubset(_ANIMATED_FORMATS)
    if count > 1 and not fits:
        raise PhotoError(f"it has {count} pages, and {target} would hold only one; use tif")


def write_photo(pages: Iterable[Page], format: str, file: BinaryIO) -> None:
    if format == "TIFF":
        return write_tiff(pages, file)
    pages = [replace(page, metadata=export_to_xmp(page.metadata, format)) for page in pages]
    first = pages[0]
    if max(first.pixels.shape) > _MAX_SIDE.get(format, 1 << 31):
        raise PhotoError(f"{format} holds {_MAX_SIDE[format]:,} pixels a side; use png or tif")
    if len(pages) > 1 and format not in ("HEIF", "JPEG"):
        # An animation has one packet, which must have the mark if any frame does.
        marked = next((page for page in pages if is_colorized(page.metadata)), first)
        first.metadata = replace(first.metadata, xmp=marked.metadata.xmp)
    if format == "HEIF":
        _write_heif(pages, file)
    elif format == "JPEGXL":
        write_jpegxl(pages, file)
    elif format in ("JPEG2000", "J2K"):
        write_jpeg2000(first, format, file)
    elif format == "JPEG":
        frames = list(map(_encode_jpeg, pages))
        file.write(join_frames(frames) if len(frames) > 1 else frames[0])
    elif format == "BMP" and first.alpha is not None:
        _write_bmp_with_alpha(first, file)
    elif len(pages) == 1 and first.pixels.itemsize == 2 and format in _WRITERS_16_BIT:
        _WRITERS_16_BIT[format](first, file)
    else:
        file.write(_encode_8_bit(pages, format))


def build_save_options(metadata: Metadata, format: str | None = None) -> dict[str, Any]:
    """Returns the options with which Pillow saves `metadata` in `format`."""
    exif = encode_exif(metadata)
    options: dict[str, Any] = {
        "dpi": metadata.dpi,
        "exif": exif and b"Exif\0\0" + exif,
        "xmp": metadata.xmp,
        "icc_profile": get_srgb_profile(),
        "comment": metadata.comment,
    }
    if format == "JPEG":
        options |= build_segment_options(metadata)
    elif format == "PNG":
        options["pnginfo"] = build_text_chunks(metadata)
    return {key: value for key, value in options.items() if value}


def _encode_8_bit(pages: list[Page], format: str) -> bytes:
    """Encodes into memory, because Pillow ignores a short write to a file on a full disk."""
    metadata, buffer = pages[0].metadata, io.BytesIO()
    first, *others = (
        Image.fromarray(p.to_rgb8() if format in _OPAQUE_FORMATS else to_8_bits(p.stack_alpha()))
        for p in pages
    )
    options = build_save_options(metadata, format)
    if format == "PNG":
        options["compress_level"] = 3
    elif format == "WEBP":
        options |= {"quality": 30, "lossless": True} if metadata.lossless else {"quality": 95}
    elif format == "AVIF":
        options |= {"quality": 90, "speed": 8}
    if others:
        options |= {"save_all": True, "append_images": others}
        options |= _build_animation_options(pages, format)
    first.save(buffer, format, **options)
    if format == "AVIF":
        set_avif_play_count(buffer.getbuffer(), metadata.play_count)
    return insert_gif_xmp(buffer.getvalue(), metadata.xmp) if format == "GIF" else buffer.getvalue()


def _encode_jpeg(page: Page) -> bytes:
    """Pillow writes only the metadata, because it holds the GIL while it encodes into memory."""
    template = _encode_8_bit([Page(np.zeros((1, 1, 3), np.uint8), None, page.metadata)], "JPEG")
    pixels = np.ascontiguousarray(page.to_rgb8())
    encoded = imagecodecs.jpeg8_encode(pixels, level=95, subsampling="420", optimize=False)
    return replace_metadata(encoded, template)


def _build_animation_options(pages: list[Page], format: str) -> dict[str, Any]:
    play_count = pages[0].metadata.play_count
    durations = [round(page.metadata.duration or 0) for page in pages]
    if format != "GIF":
        loop = play_count if format == "PNG" else min(play_count, _MAX_LOOP)
        return {"duration": durations, "loop": loop}
    # GIF counts only the repeats, and plays once if it has no count.
    repeat_count = None if play_count == 1 else min(max(play_count - 1, 0), _MAX_LOOP)
    return {"duration": durations, "loop": repeat_count, "disposal": 2}  # 2 clears each frame


def _write_bmp_with_alpha(page: Page, file: BinaryIO) -> None:
    """Pillow's BMP header has no alpha mask, so readers would treat the image as opaque."""
    bgra = to_8_bits(page.stack_alpha())[..., [2, 1, 0, 3]]
    encoded, dpi = bytearray(cv2.imencode(".bmp", bgra)[1].data), page.metadata.dpi or (0, 0)
    struct.pack_into("<2i", encoded, 38, *(round(value / 0.0254) for value in dpi))
    file.write(encoded)


def _write_png_16_bit(page: Page, file: BinaryIO) -> None:
    """Encodes the pixels with libpng, and inserts the metadata chunks that Pillow writes."""
    chunks = _encode_8_bit([Page(np.zeros((1, 1, 3), np.uint8), None, page.metadata)], "PNG")
    samples = np.ascontiguousarray(page.stack_alpha())
    encoded = memoryview(imagecodecs.png_encode(samples, level=1))
    header_size = 33  # the signature and IHDR
    metadata = chunks[header_size : chunks.rindex(b"IDAT") - 4]
    for part in (encoded[:header_size], metadata, encoded[header_size:]):
        file.write(part)


def _write_avif_16_bit(page: Page, file: BinaryIO) -> None:
    bits = _get_codec_depth(page)
    blocks = {
        cv2.IMAGE_METADATA_EXIF: encode_exif(page.metadata),
        cv2.IMAGE_METADATA_XMP: page.metadata.xmp,
    }
    tags = {kind: np.frombuffer(data, np.uint8) for kind, data in blocks.items() if data}
    samples = page.stack_alpha() >> (16 - bits)
    bgr = samples[..., [2, 1, 0, 3][: samples.shape[2]]]
    flags = [cv2.IMWRITE_AVIF_DEPTH, bits, cv2.IMWRITE_AVIF_QUALITY, 90]
    ok, encoded = cv2.imencodeWithMetadata(".avif", bgr, list(tags), list(tags.values()), flags)
    if not ok:
        raise PhotoError("the AVIF encoder refused it; use png or tif")
    file.write(encoded.data)


def _write_ppm_16_bit(page: Page, file: BinaryIO) -> None:
    file.write(cv2.imencode(".ppm", page.pixels[..., ::-1])[1].data)


def _write_heif(pages: list[Page], file: BinaryIO) -> None:
    heif = pillow_heif.HeifFile()
    for page in pages:
        samples = page.stack_alpha()
        mode = "RGBA"[: samples.shape[2]]
        if samples.itemsize == 2:
            bits = _get_codec_depth(page)
            samples, mode = samples >> (16 - bits), f"{mode};{bits}"
        image = heif.add_frombytes(mode, samples.shape[1::-1], samples.tobytes())
        image.info.update(build_save_options(page.metadata, "HEIF"))
    heif.save(file, quality=75, enc_params={"preset": "fast"})


def _get_codec_depth(page: Page) -> int:
    return 10 if page.metadata.bits == 10 else 12


_WRITERS_16_BIT = {"PNG": _write_png_16_bit, "AVIF": _write_avif_16_bit, "PPM": _write_ppm_16_bit}
