"""Metadata stays true of the output, and survives a change of format."""

import hashlib
import io
import pickle
import re
import struct
from importlib.metadata import version

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from photo_support import (
    build_xmp,
    convert_photo,
    decode_page,
    encode_tiff,
    find_xmp,
    find_xmp_values,
    open_image,
)
from PIL import Image, IptcImagePlugin, PngImagePlugin
from support import create_photo, encode_image

from ct2 import Colorizer
from ct2.images.jpeg_segments import join_frames
from ct2.images.page import Metadata
from ct2.images.provenance import is_colorized, mark_colorized
from ct2.images.read import Photo

GRAY = create_photo().convert("L")
XMP_FORMATS = ["JPEG", "PNG", "TIFF", "WEBP", "GIF", "HEIF", "AVIF", "JPEG2000", "JPEGXL"]
SOURCE_TYPE = "http://cv.iptc.org/newscodes/digitalsourcetype/compositeWithTrainedAlgorithmicMedia"
IPTC_EXTENSION = "http://iptc.org/std/Iptc4xmpExt/2008-02-29/"
TIFF, DC = "http://ns.adobe.com/tiff/1.0/", "http://purl.org/dc/elements/1.1/"


def build_exif(tags, byte_order=">"):
    exif = Image.Exif()
    exif.endian = byte_order
    exif.update(tags)
    return exif.tobytes()


def encode_png_text(text, image=GRAY, **options):
    chunks = PngImagePlugin.PngInfo()
    for key, value in text.items():
        chunks.add_text(key, value)
    return encode_image(image, "PNG", pnginfo=chunks, **options)


def encode_with_xmp(image, format, packet, orientation=None):
    tags = {274: orientation} if orientation else {}
    if format == "TIFF":
        return encode_image(image, format, tiffinfo=tags | {700: packet})
    if format == "PNG":
        return encode_png_text({"XML:com.adobe.xmp": packet}, image, exif=build_exif(tags))
    return encode_image(image, format, xmp=packet, exif=build_exif(tags))


def build_iptc(datasets):
    return b"".join(struct.pack(">BBBH", 0x1C, 2, n, len(value)) + value for n, value in datasets)


def encode_animation(format, **options):
    first, *others = (create_photo(seed).convert("L") for seed in range(2))
    return encode_image(first, format, save_all=True, append_images=others, duration=50, **options)


@pytest.mark.parametrize("format", XMP_FORMATS)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_mark_is_written_and_read_back(format, dtype):
    source = encode_tiff(np.asarray(GRAY, dtype))
    output = convert_photo(source, format)
    packet = find_xmp(output)
    assert find_xmp_values(packet, "DigitalSourceType") == [SOURCE_TYPE]
    assert find_xmp_values(packet, "Version") == [version("ct2")]
    assert find_xmp_values(packet, "ModelDigest") == ["0123abcd"]
    assert is_colorized(decode_page(output).metadata)
    assert not is_colorized(decode_page(source).metadata)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "GIF", "HEIF", "AVIF", "JPEGXL"])
def test_every_page_has_the_mark(format):
    pages = Photo(convert_photo(encode_animation("PNG"), format)).iter_pages()
    assert [is_colorized(page.metadata) for page in pages] == [True, True]


def test_mpo_frames_are_readable_by_pillow():
    frames = [encode_image(create_photo(seed), exif=build_exif({270: "a"})) for seed in range(3)]
    image = open_image(join_frames(frames))
    for index, frame in enumerate(frames):
        image.seek(index)
        assert image.tobytes() == open_image(frame).tobytes()


@pytest.mark.parametrize(
    "earlier",
    [
        {"attributes": 'e:DigitalSourceType="print"', "content": "<dc:source>Box 12</dc:source>"},
        {
            "attributes": 'dc:source="Box 12"',
            "content": f'<e:DigitalSourceType rdf:resource="{SOURCE_TYPE}"/>',
        },
    ],
)
def test_mark_replaces_an_earlier_source_type(earlier):
    metadata = Metadata(xmp=build_xmp(**earlier, e=IPTC_EXTENSION, dc=DC))
    assert not is_colorized(metadata)
    mark_colorized(metadata, "first")
    mark_colorized(metadata, "second")
    assert find_xmp_values(metadata.xmp, "DigitalSourceType") == [SOURCE_TYPE]
    assert find_xmp_values(metadata.xmp, "ModelDigest") == ["second"]
    assert find_xmp_values(metadata.xmp, "source") == ["Box 12"]


@pytest.fixture(scope="module")
def library_result(tiny_model):
    return Colorizer.load(tiny_model)(encode_png_text({"Title": "Harbor"}, dpi=(300, 300)))


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        *((suffix, {}) for suffix in ("jpg", "png", "tif", "webp", "gif", "jp2", "jxl")),
        ("jpg", {"quality": 50}),
        ("png", {"optimize": True}),
        ("tif", {"compression": "tiff_lzw"}),
        ("tif", {"exif": Image.Exif()}),
        ("webp", {"lossless": True}),
    ],
)
def test_library_result_saves_the_mark_but_not_the_source_text(
    library_result, tmp_path, suffix, options
):
    path = tmp_path / f"new.{suffix}"
    pickle.loads(pickle.dumps(library_result)).save(path, **options)
    page = decode_page(path.read_bytes())
    assert is_colorized(page.metadata)
    assert b"Harbor" not in path.read_bytes()
    assert suffix == "gif" or page.metadata.dpi == pytest.approx((300, 300), abs=0.01)
    assert np.abs(page.pixels - np.asarray(library_result, int)).mean() < 8


def test_library_result_saves_to_a_file_object(library_result):
    library_result.save(buffer := io.BytesIO(), "png")
    assert find_xmp_values(find_xmp(buffer.getvalue()), "DigitalSourceType") == [SOURCE_TYPE]
    assert open_image(buffer.getvalue()).tobytes() == library_result.tobytes()
    library_result.save(buffer := io.BytesIO(), "jpeg", dpi=(600, 600))
    assert open_image(buffer.getvalue()).getexif()[282] == 600
    with pytest.raises(ValueError, match="unknown file extension"):
        library_result.save(io.BytesIO())


@pytest.mark.parametrize(
    "packet",
    [
        b"<x:xmpmeta>Box 12",
        b"\xfe\x01 Box 12",
        b'<!DOCTYPE x [<!ENTITY a "Box 12"><!ENTITY b "&a;&a;">]>' + build_xmp("<c>&b;</c>"),
        build_xmp("<a>" * 3000 + "Box 12" + "</a>" * 3000),
        build_xmp("<dc:source>Box 12 é</dc:source>", dc=DC).decode().encode("latin-1"),
        build_xmp("<dc:source>Box 12</dc:source>", dc=DC).decode().encode("utf-16"),
        build_xmp("<dc:source>Box 12</dc:source>", dc=DC) + b"\0\0",
    ],
    ids=["unclosed", "binary", "entities", "deep", "latin-1", "utf-16", "padded"],
)
def test_unusual_xmp_keeps_its_text_and_gets_the_mark(packet):
    output = find_xmp(convert_photo(encode_with_xmp(GRAY, "JPEG", packet, 6), "JPEG"))
    assert find_xmp_values(output, "DigitalSourceType") == [SOURCE_TYPE]
    assert output.count(b"Box 12") == 1


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("exif_orientation", [None, 6])
@pytest.mark.parametrize(
    "packet",
    [
        build_xmp(attributes='tiff:Orientation="6"', tiff=TIFF),
        build_xmp(attributes="t:Orientation = '6'", t=TIFF),
        build_xmp(f'<Orientation xmlns="{TIFF}"> 6 </Orientation>'),
    ],
    ids=["usual", "other prefix", "default namespace"],
)
def test_xmp_orientation_is_applied_once_and_reset(format, exif_orientation, packet):
    source = encode_with_xmp(GRAY.rotate(90, expand=True), format, packet, exif_orientation)
    output = convert_photo(source, "PNG")
    assert np.abs(np.asarray(open_image(output).convert("L"), int) - GRAY).mean() < 5
    assert find_xmp_values(find_xmp(output), "Orientation") == ["1"]


def test_png_raw_profiles_are_read_and_not_copied():
    profiles = {
        "exif": build_exif({274: 6, 315: "Lange"}),
        "xmp": build_xmp(attributes='tiff:Orientation="6"', tiff=TIFF),
        "iptc": build_iptc([(120, b"Harbor")]),
    }
    text = {f"Raw profile type {k}": f"\n{k}\n{len(v):8}\n{v.hex()}\n" for k, v in profiles.items()}
    output = convert_photo(encode_png_text(text | {"exif:Orientation": "6"}), "PNG")
    image = open_image(output)
    assert image.size == GRAY.size[::-1]
    assert list(image.text) == ["XML:com.adobe.xmp"]
    assert (image.getexif().get(274, 1), image.getexif()[315]) == (1, "Lange")
    assert find_xmp_values(image.info["xmp"], "Orientation") == ["1"]
    assert find_xmp_values(image.info["xmp"], "description") == ["Harbor"]


REGION_NAMESPACES = {
    "rs": "http://www.metadataworkinggroup.com/schemas/regions/",
    "area": "http://ns.adobe.com/xmp/sType/Area#",
    "dim": "http://ns.adobe.com/xap/1.0/sType/Dimensions#",
    "MP": "http://ns.microsoft.com/photo/1.2/",
    "MPRI": "http://ns.microsoft.com/photo/1.2/t/RegionInfo#",
    "MPReg": "http://ns.microsoft.com/photo/1.2/t/Region#",
}
REGIONS = """
<rs:Regions rdf:parseType="Resource"><rs:AppliedToDimensions dim:w="100" dim:h="80"/>
<rs:RegionList><rdf:Bag><rdf:li rdf:parseType="Resource"><rs:Area><rdf:Description area:x="0.25"
 area:w="0.3"><area:y>0.35</area:y><area:h>0.2</area:h></rdf:Description></rs:Area></rdf:li>
</rdf:Bag></rs:RegionList></rs:Regions>
<MP:RegionInfo rdf:parseType="Resource"><MPRI:Regions><rdf:Bag>
<rdf:li MPReg:Rectangle="0.1, 0.25, 0.3, 0.2"/><rdf:li MPReg:Rectangle="invalid"/>
</rdf:Bag></MPRI:Regions></MP:RegionInfo>"""


@pytest.mark.parametrize("format", ["JPEG", "TIFF", "HEIF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_face_regions_follow_the_pixels(format, orientation):
    stored = Image.new("L", (100, 80))
    stored.paste(255, (10, 20, 40, 36))
    source = encode_with_xmp(stored, format, build_xmp(REGIONS, **REGION_NAMESPACES), orientation)
    image = open_image(convert_photo(source, "PNG"))
    face = image.convert("L").point(lambda value: 255 * (value > 127)).getbbox()
    left, top, right, bottom = np.divide(face, image.size * 2)
    width, height = right - left, bottom - top
    values = {name: list(map(float, find_xmp_values(image.info["xmp"], name))) for name in "xywh"}
    assert values["x"] + values["y"] == pytest.approx([left + width / 2, top + height / 2])
    assert values["w"] + values["h"] == pytest.approx([image.width, width, image.height, height])
    rectangle = find_xmp_values(image.info["xmp"], "Rectangle")[0].split(",")
    assert list(map(float, rectangle)) == pytest.approx([left, top, width, height])


def test_a_comparison_has_the_mark_but_no_face_regions(tiny_model):
    source = encode_image(create_photo(), xmp=build_xmp(REGIONS, **REGION_NAMESPACES))
    for compare in (False, True):
        xmp = Colorizer.load(tiny_model)(source, compare=compare).info["xmp"]
        assert find_xmp_values(xmp, "DigitalSourceType") == [SOURCE_TYPE]
        assert [bool(find_xmp_values(xmp, name)) for name in ("x", "Rectangle")] == [
            not compare
        ] * 2


@pytest.mark.parametrize(
    ("namespace", "name"),
    [
        ("http://ns.google.com/photos/1.0/camera/", "MotionPhoto"),
        ("http://ns.google.com/photos/1.0/camera/", "MicroVideoOffset"),
        ("http://ns.google.com/photos/1.0/container/", "Directory"),
        ("http://ns.adobe.com/hdr-gain-map/1.0/", "Version"),
        ("http://ns.apple.com/HDRGainMap/1.0/", "HDRGainMapVersion"),
        ("http://ns.adobe.com/xap/1.0/", "Thumbnails"),
    ],
)
def test_claim_of_a_dropped_attachment_is_removed(namespace, name):
    for form in ({"content": f"<a:{name}>1</a:{name}>"}, {"attributes": f'a:{name}="1"'}):
        packet = build_xmp(**form, a=namespace).replace(b"about=", b'value="kept" rdf:about=')
        output = find_xmp(convert_photo(encode_image(GRAY, xmp=packet) + b"video", "JPEG"))
        assert namespace.encode() not in output
        assert find_xmp_values(output, "value") == ["kept"]


@pytest.mark.parametrize("format", ["JPEG", "TIFF", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("byte_order", "encoding"), [("<", "utf-16-le"), (">", "utf-16-be"), (">", "utf-16")]
)
def test_utf16_comment_matches_the_output_byte_order(format, byte_order, encoding):
    text = "祖母, Köln 1931 📷"
    exif = build_exif({0x8769: {0x9286: b"UNICODE\0" + text.encode(encoding)}}, byte_order)
    tags = Image.open(io.BytesIO(convert_photo(encode_image(GRAY, exif=exif), format))).getexif()
    output_encoding = "utf-16-le" if tags.endian == "<" else "utf-16-be"
    assert tags.get_ifd(0x8769)[0x9286][8:].decode(output_encoding) == text


@pytest.mark.parametrize(
    ("jfif", "exif", "unit", "expected"),
    [(96, 600, 2, 600), (72, 100, 3, 254), (300, 72, 2, 300), (300, 0, 2, 300), (300, 5, 1, 300)],
)
@pytest.mark.parametrize("format", ["JPEG", "JPEG2000"])
def test_exif_resolution_has_precedence_over_jfif(format, jfif, exif, unit, expected):
    tags = build_exif({282: exif, 283: exif, 296: unit})
    output = convert_photo(encode_image(GRAY, dpi=(jfif, jfif), exif=tags), format)
    assert open_image(output).info["dpi"] == pytest.approx((expected, expected))
    assert decode_page(output).metadata.dpi == (expected, expected)


@pytest.mark.parametrize("format", sorted(set(XMP_FORMATS) - {"PNG"}))
def test_png_text_is_carried_in_xmp(format):
    text = {"Title": "港 <b> & co", "Description": "Portrait, 1943", "Shelf": "12"}
    packet = find_xmp(convert_photo(encode_png_text(text), format))
    assert find_xmp_values(packet, "title") == [text["Title"]]
    assert find_xmp_values(packet, "description") == [text["Description"]]
    assert find_xmp_values(packet, "Text") == ["Shelf: 12"]


@given(st.text(st.characters(exclude_categories=["Cc", "Cs", "Cn"]) | st.sampled_from('<&"\r\n')))
def test_any_title_stays_text(title):
    title = f"]]></rdf:li>{title}"
    packet = find_xmp(convert_photo(encode_png_text({"Title": title + "\x01"}), "JPEG"))
    assert find_xmp_values(packet, "title") == [title]


def test_conflicting_title_does_not_replace_the_xmp_title():
    text = {"Title": "Pier", "XML:com.adobe.xmp": build_xmp("<dc:title>Harbor</dc:title>", dc=DC)}
    packet = find_xmp(convert_photo(encode_png_text(text), "JPEG"))
    assert find_xmp_values(packet, "title") == ["Harbor"]
    assert find_xmp_values(packet, "Text") == ["Title: Pier"]


@pytest.mark.parametrize("format", sorted(set(XMP_FORMATS) - {"JPEG", "TIFF"}))
def test_iptc_and_exif_text_are_carried(format):
    datasets = [(5, b"K\xf6ln"), (25, b"ship"), (25, "港".encode()), (55, b"19360300")]
    iptc = build_iptc(datasets)
    tags = [(33723, 7, len(iptc), iptc), (315, "s", 0, "Lange")]
    output = convert_photo(encode_tiff(np.asarray(GRAY), extratags=tags), format)
    packet = find_xmp(output)
    assert find_xmp_values(packet, "title") == ["Köln"]
    assert find_xmp_values(packet, "subject") == ["ship", "港"]
    assert find_xmp_values(packet, "DateCreated") == ["1936-03"]
    if format == "GIF":
        assert find_xmp_values(packet, "creator") == ["Lange"]
    else:
        assert decode_page(output).metadata.tags[315] == "Lange"


def test_long_xmp_is_written_and_read_as_extended_xmp():
    history = "é0123456789" * 20_000
    packet = build_xmp(f"<dc:source>{history}</dc:source><dc:title>Harbor</dc:title>", dc=DC)
    output = convert_photo(encode_with_xmp(GRAY, "PNG", packet), "JPEG")
    image = open_image(output)
    assert find_xmp_values(image.info["xmp"], "title") == ["Harbor"]
    assert find_xmp_values(image.info["xmp"], "DigitalSourceType") == [SOURCE_TYPE]
    [guid] = find_xmp_values(image.info["xmp"], "HasExtendedXMP")
    header = b"http://ns.adobe.com/xmp/extension/\0" + guid.encode()
    chunks = [data[len(header) :] for _, data in image.applist if data.startswith(header)]
    extended = b"".join(chunk[8:] for chunk in chunks)
    assert hashlib.md5(extended).hexdigest().upper() == guid
    assert struct.unpack_from(">II", chunks[1]) == (len(extended), len(chunks[0]) - 8)
    assert find_xmp_values(extended, "source") == [history]
    merged = find_xmp(convert_photo(convert_photo(output, "JPEG"), "PNG"))
    assert find_xmp_values(merged, "source") == [history]
    assert find_xmp_values(merged, "HasExtendedXMP") == []


def test_long_exif_and_iptc_fit_in_a_jpeg():
    description, keywords = "harbor" * 20_000, [b"keyword %d" % index for index in range(6000)]
    iptc = build_iptc([(25, keyword) for keyword in keywords])
    tags = [(33723, 7, len(iptc), iptc), (315, "s", 0, "Lange")]
    jpeg = convert_photo(
        encode_tiff(np.asarray(GRAY), description=description, extratags=tags), "JPEG"
    )
    assert open_image(jpeg).getexif()[315] == "Lange"
    tiff = Image.open(io.BytesIO(convert_photo(jpeg, "TIFF")))
    assert IptcImagePlugin.getiptcinfo(tiff)[2, 25] == keywords
    assert find_xmp_values(tiff.info["xmp"], "description") == [description]


def read_play_count(data, format):
    if format == "AVIF":  # the track's duration in milliseconds, of which one play takes 100
        duration = struct.unpack_from(">q", data, re.search(b"tkhd", data).end() + 28)[0]
        return max(0, duration // 100)
    loop = open_image(data).info.get("loop")
    return {None: 1, 0: 0}.get(loop, loop and loop + 1) if format == "GIF" else loop


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "AVIF"])
@pytest.mark.parametrize(
    ("source_format", "loop", "expected"),
    [("GIF", None, 1), ("GIF", 0, 0), ("GIF", 2, 3), ("PNG", 1, 1), ("WEBP", 2, 2), ("AVIF", 0, 0)],
)
def test_play_count_is_preserved(format, source_format, loop, expected):
    output = convert_photo(encode_animation(source_format, loop=loop), format)
    assert read_play_count(output, format) == expected
    assert read_play_count(convert_photo(output, "PNG"), "PNG") == expected


def test_animated_avif_has_no_timestamp():
    output = convert_photo(encode_animation("PNG"), "AVIF")
    for kind in (b"mvhd", b"tkhd", b"mdhd"):
        assert output.partition(kind)[2][4:20] == bytes(16)
