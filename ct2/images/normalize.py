"""The last step of every decoder: converts to sRGB, rotates upright and updates the metadata."""

from PIL.ExifTags import IFD

from ct2.images.orientation import ORIENTATIONS, orient_samples
from ct2.images.page import Metadata, Page, Samples
from ct2.images.profiles import to_srgb
from ct2.images.xmp_update import read_xmp_orientation, update_xmp

_SUBJECT_POSITION_TAGS = (0x9214, 0xA214)  # their coordinates refer to the stored pixels


def build_page(
    samples: Samples,
    profile: bytes | None,
    metadata: Metadata,
    orientation: int | None,
    is_upright: bool = False,
) -> Page:
    """If `orientation` is None, XMP's applies. `is_upright` means that the codec has applied it."""
    pixels, alpha = to_srgb(samples[0], profile or None), samples[1]
    if orientation is None and not is_upright:
        orientation = read_xmp_orientation(metadata.xmp)
    if orientation is None or orientation not in ORIENTATIONS:
        orientation = 1
    if metadata.xmp:
        metadata.xmp = update_xmp(metadata.xmp, orientation)
    if orientation != 1:
        if not is_upright:
            pixels, alpha = orient_samples((pixels, alpha), orientation)
        if metadata.dpi and ORIENTATIONS[orientation].is_transposed:
            metadata.dpi = metadata.dpi[::-1]
        for tag in _SUBJECT_POSITION_TAGS:
            metadata.tags.get(IFD.Exif, {}).pop(tag, None)
    return Page(pixels, alpha, metadata)
