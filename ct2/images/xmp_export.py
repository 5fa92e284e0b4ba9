"""Moves descriptive text into XMP when the output format has no field for it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from PIL.ExifTags import IFD, TAGS, Base

from ct2.images.exif import UTF16_PREFIX, encode_exif
from ct2.images.iptc import format_date, parse_datasets
from ct2.images.page import Metadata
from ct2.images.xmp import Xmp, decode_text

MAX_SEGMENT_BYTES = 65_400  # of a JPEG segment's payload, less room for its identifier
_COMMENT = "exif:UserComment"
_PNG_PROPERTIES = {
    "title": "dc:title", "description": "dc:description", "author": "dc:creator",
    "copyright": "dc:rights", "software": "xmp:CreatorTool", "comment": _COMMENT,
}  # fmt: skip
_IPTC_PROPERTIES = {
    5: "dc:title", 15: "photoshop:Category", 20: "photoshop:SupplementalCategories",
    25: "dc:subject", 40: "photoshop:Instructions", 55: "photoshop:DateCreated", 80: "dc:creator",
    85: "photoshop:AuthorsPosition", 90: "photoshop:City", 92: "Iptc4xmpCore:Location",
    95: "photoshop:State", 100: "Iptc4xmpCore:CountryCode", 101: "photoshop:Country",
    103: "photoshop:TransmissionReference", 105: "photoshop:Headline", 110: "photoshop:Credit",
    115: "photoshop:Source", 116: "dc:rights", 120: "dc:description", 122: "photoshop:CaptionWriter",
}  # fmt: skip
_IPTC_TEXT_DATASETS = range(1, 200)  # the others are binary
_EXIF_PROPERTIES: dict[int, str] = {
    Base.ImageDescription: "dc:description", Base.Artist: "dc:creator", Base.Copyright: "dc:rights",
    Base.XPTitle: "dc:title", Base.UserComment: _COMMENT,
}  # fmt: skip
_WINDOWS_TAGS = range(Base.XPTitle, Base.XPSubject + 1)  # always little-endian UTF-16
type _Field = tuple[str, str | None, list[str]]  # a label, the XMP property if any, and the values


def export_to_xmp(metadata: Metadata, format: str) -> Metadata:
    """Returns `metadata` with the PNG text, comment, IPTC and EXIF that `format` lacks in its XMP."""
    fields: list[_Field] = []
    if format != "PNG":
        fields += [(k, _PNG_PROPERTIES.get(k.lower()), [v]) for k, v in metadata.text.items()]
    # Few programs read IPTC that spans several JPEG segments.
    if metadata.iptc and format != "TIFF" and not _fits_jpeg_segment(metadata.iptc, format):
        fields += _iter_iptc_fields(metadata.iptc)
    if metadata.comment and format != "GIF" and not _fits_jpeg_segment(metadata.comment, format):
        fields.append(("Comment", _COMMENT, [decode_text(metadata.comment)]))
        metadata = replace(metadata, comment=None)
    if format == "GIF":
        fields += _iter_exif_fields(metadata.tags | metadata.tags.get(IFD.Exif, {}))
    elif format == "JPEG" and len(repr(metadata.tags)) > MAX_SEGMENT_BYTES // 8:  # a fast bound
        metadata, removed = _shrink_exif(metadata)
        fields += _iter_exif_fields(removed)
    return replace(metadata, xmp=_add_fields(metadata.xmp, fields)) if fields else metadata


def _fits_jpeg_segment(data: bytes, format: str) -> bool:
    return format == "JPEG" and len(data) <= MAX_SEGMENT_BYTES


def _add_fields(packet: bytes | None, fields: list[_Field]) -> bytes:
    """A value that has no property, or that conflicts with the packet's, goes to `ct2:Text`."""
    xmp, others = Xmp(packet), []
    for label, name, values in fields:
        existing = xmp.get_property(name) if name else ""
        if name and existing is None:
            xmp.add_property(name, values)
        else:
            others += [f"{label}: {value}" for value in values if value not in (existing or "")]
    if others:
        xmp.add_property("ct2:Text", others)
    return xmp.serialize()


def _iter_iptc_fields(iptc: bytes) -> Iterator[_Field]:
    for number, values in parse_datasets(iptc).items():
        if number in _IPTC_TEXT_DATASETS:
            name, texts = _IPTC_PROPERTIES.get(number), list(map(decode_text, values))
            is_date = name == "photoshop:DateCreated"
            yield f"IPTC 2:{number}", name, list(map(format_date, texts)) if is_date else texts


def _iter_exif_fields(tags: dict[int, Any]) -> Iterator[_Field]:
    for tag, value in tags.items():
        if isinstance(value, bytes):
            if tag in _WINDOWS_TAGS:
                value = value.decode("utf-16-le", "replace")
            elif value.startswith(UTF16_PREFIX):
                value = value.removeprefix(UTF16_PREFIX).decode("utf-16-be", "replace")
            elif tag < IFD.Exif or tag == Base.UserComment:
                value = decode_text(value[8:] if tag == Base.UserComment else value)
        if isinstance(value, str) and (text := value.strip("\0 ")):
            yield TAGS.get(tag, str(tag)), _EXIF_PROPERTIES.get(tag), [text]


def _shrink_exif(metadata: Metadata) -> tuple[Metadata, dict[int, Any]]:
    """Removes the largest tags until the EXIF fits in one JPEG segment, and returns them too."""
    tags = {k: dict(v) if isinstance(v, dict) else v for k, v in metadata.tags.items()}
    groups = [tags, *(value for value in tags.values() if isinstance(value, dict))]
    entries = [(g, tag) for g in groups for tag in g if not isinstance(g[tag], dict)]
    entries.sort(key=lambda entry: len(repr(entry[0][entry[1]])))
    metadata, removed = replace(metadata, tags=tags), {}
    while len(encode_exif(metadata)) > MAX_SEGMENT_BYTES:
        group, tag = entries.pop()
        removed[tag] = group.pop(tag)
    return metadata, removed
