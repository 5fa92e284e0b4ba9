"""Updates a source's XMP, so that it is true of the upright, re-encoded page."""

import contextlib
import re
from xml.etree.ElementTree import Element

from ct2.images.orientation import ORIENTATIONS, orient_box
from ct2.images.xmp import Xmp, get_field, qualify_name, set_field

# Prefixes of qualified names. These declare a gain map, depth map or video after the main image.
_ATTACHMENT_PROPERTIES = (
    "{http://ns.adobe.com/hdr-gain-map/",
    "{http://ns.apple.com/HDRGainMap/",
    "{http://ns.apple.com/pixeldatainfo/",
    "{http://ns.google.com/photos/1.0/container/",
    "{http://ns.google.com/photos/dd/",
    "{http://ns.google.com/photos/1.0/camera/}MotionPhoto",
    "{http://ns.google.com/photos/1.0/camera/}MicroVideo",
    "{http://ns.oplus.com/photos/1.0/camera/",
)
_ENCODING_PROPERTIES = (
    "xmp:Thumbnails", "xmpNote:HasExtendedXMP", "photoshop:ColorMode", "photoshop:ICCProfile",
    "tiff:BitsPerSample", "tiff:Compression", "tiff:PhotometricInterpretation",
    "tiff:SamplesPerPixel",
)  # fmt: skip
_STALE_PREFIXES = (*_ATTACHMENT_PROPERTIES, *map(qualify_name, _ENCODING_PROPERTIES))
# A packet that contains none of these needs no parsing.
_STALE_SUBSTRINGS = [(name.partition("}")[2] or name[1:]).encode() for name in _STALE_PREFIXES]
_ORIENTATION_PROPERTIES = ("tiff:Orientation", "exif:Orientation")
_ROTATED = r"""(Orientation\s*(?:=\s*["']|(?:\s[^<>]{0,200})?>)\s*)[2-8]"""
_ROTATED_BYTES = re.compile(_ROTATED.encode())
_AXIS_PROPERTIES = (
    ("tiff:ImageWidth", "tiff:ImageLength"),
    ("tiff:XResolution", "tiff:YResolution"),
    ("exif:PixelXDimension", "exif:PixelYDimension"),
)


def read_xmp_orientation(packet: bytes | None) -> int:
    if not packet or not _ROTATED_BYTES.search(packet):
        return 1
    value = (Xmp(packet).get_property("tiff:Orientation") or "").strip()
    return int(value) if value in map(str, ORIENTATIONS) else 1


def update_xmp(packet: bytes, orientation: int) -> bytes:
    """Returns `packet` for pixels to which the EXIF `orientation` has been applied."""
    is_stale = _ROTATED_BYTES.search(packet) or any(text in packet for text in _STALE_SUBSTRINGS)
    if orientation == 1 and not is_stale:
        return packet
    xmp = Xmp(packet)
    xmp.remove_properties(lambda name: name.startswith(_STALE_PREFIXES))
    for name in _ORIENTATION_PROPERTIES:
        set_field(xmp.root, name, "1")
    if unparsed := xmp.get_property("ct2:UnparsedXMP"):
        set_field(xmp.root, "ct2:UnparsedXMP", re.sub(_ROTATED, r"\g<1>1", unparsed))
    if orientation != 1:
        _orient_regions(xmp.root, orientation)
    if ORIENTATIONS[orientation].is_transposed:
        for names in _AXIS_PROPERTIES:
            _swap_fields(xmp.root, *names)
        for dimensions in xmp.root.iter(qualify_name("mwg-rs:AppliedToDimensions")):
            _swap_fields(dimensions, "stDim:w", "stDim:h")
    return xmp.serialize()


def remove_regions(packet: bytes | None) -> bytes:
    """Returns `packet` without its face and image regions, for an image with another layout."""
    xmp = Xmp(packet)
    xmp.remove_properties(lambda name: name.endswith(("}Regions", "}RegionInfo", "}ImageRegion")))
    return xmp.serialize()


def _orient_regions(root: Element, orientation: int) -> None:
    """Transforms the face regions. One with invalid coordinates is left as it is."""
    for area in root.iter(qualify_name("mwg-rs:Area")):
        with contextlib.suppress(ValueError, ZeroDivisionError):
            _orient_mwg_area(area, root, orientation)
    for region in root.iter(qualify_name("rdf:li")):
        with contextlib.suppress(ValueError):
            # Microsoft's rectangle is left, top, width and height, from 0 to 1.
            left, top, w, h = map(float, (get_field(region, "MPReg:Rectangle") or "").split(","))
            x, y, w, h = orient_box(left + w / 2, top + h / 2, w, h, orientation)
            values = map(_format_number, (x - w / 2, y - h / 2, w, h))
            set_field(region, "MPReg:Rectangle", ", ".join(values))


def _orient_mwg_area(area: Element, root: Element, orientation: int) -> None:
    """An area is its center, and for a rectangle its size."""
    names = ("stArea:x", "stArea:y", "stArea:w", "stArea:h")
    extent = [1.0, 1.0]
    if get_field(area, "stArea:unit") == "pixel":
        extent = [float(get_field(root, name) or 0) for name in ("stDim:w", "stDim:h")]
    x, y, w, h = (
        float(get_field(area, name) or 0) / size
        for name, size in zip(names, extent * 2, strict=True)
    )
    if ORIENTATIONS[orientation].is_transposed:
        extent.reverse()
    box = orient_box(x, y, w, h, orientation)
    for name, value, size in zip(names, box, extent * 2, strict=True):
        set_field(area, name, _format_number(value * size))


def _swap_fields(parent: Element, first: str, second: str) -> None:
    first_value, second_value = get_field(parent, first), get_field(parent, second)
    if first_value and second_value:
        set_field(parent, first, second_value)
        set_field(parent, second, first_value)


def _format_number(value: float) -> str:
    return f"{value:z.6f}".rstrip("0").rstrip(".")
