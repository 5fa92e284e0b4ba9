"""The XMP mark that tells predicted colors from real ones."""

from functools import cache, lru_cache
from importlib.metadata import version

from ct2.images.page import Metadata
from ct2.images.xmp import NAMESPACES, Xmp, qualify_name

MARK_PROPERTIES = ("Iptc4xmpExt:DigitalSourceType", "ct2:Version", "ct2:ModelDigest")
_SOURCE_TYPE = "http://cv.iptc.org/newscodes/digitalsourcetype/compositeWithTrainedAlgorithmicMedia"
_get_version = cache(version)


def mark_colorized(metadata: Metadata, model_digest: str) -> None:
    """Sets IPTC's DigitalSourceType, ct2's version and `model_digest` in the XMP of `metadata`."""
    metadata.xmp = _add_mark(metadata.xmp, model_digest)


def is_colorized(metadata: Metadata) -> bool:
    """True if ct2 colorized the page. Another program's DigitalSourceType does not count."""
    if NAMESPACES["ct2"].encode() not in (metadata.xmp or b""):
        return False
    return Xmp(metadata.xmp).get_property("ct2:ModelDigest") is not None


@lru_cache(maxsize=1)  # most photos have no XMP, and the frames of an animation share theirs
def _add_mark(packet: bytes | None, model_digest: str) -> bytes:
    xmp, values = Xmp(packet), (_SOURCE_TYPE, _get_version("ct2"), model_digest)
    xmp.remove_properties(set(map(qualify_name, MARK_PROPERTIES)).__contains__)
    for name, value in zip(MARK_PROPERTIES, values, strict=True):
        xmp.add_property(name, [value])
    return xmp.serialize()
