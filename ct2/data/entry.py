"""A source file or container member, and its classification by file name."""

import os
import re
from enum import Enum
from typing import NamedTuple

from ct2.images.formats import FORMAT_OF_SUFFIX
from ct2.storage import Location

STORED = "stored"
NOT_A_PHOTO = "not a photo"


class EntryKind(Enum):
    PHOTO = "photo"
    UNNAMED = "unnamed"  # no known suffix: decoded if the content is an image, else skipped
    TAR = "tar"  # plain or compressed
    ZIP = "zip"
    PARQUET = "parquet"
    SKIPPED = "skipped"
    BROKEN = "broken"  # a truncated container, or a file that cannot be opened


CONTAINER_KINDS = (EntryKind.TAR, EntryKind.ZIP, EntryKind.PARQUET)


class Layer(NamedTuple):
    """A span of a file, or of the previous layer, that decompresses to a stream of its own."""

    codec: str  # STORED if it is not compressed
    offset: int
    size: int


class Entry(NamedTuple):
    name: str  # a relative path without `..`
    file: Location
    stamp: str
    offset: int  # in `file`, or in the last of `layers`; for Parquet, the row group
    size: int
    kind: EntryKind
    cause: str = ""
    row: int | None = None  # the image's index in the Parquet row group
    depth: int = 0  # number of enclosing containers
    caption: str = ""
    layers: tuple[Layer, ...] = ()  # outermost first
    crc: int | None = None  # of a zip member
    original_name: str = ""  # set if `name` was changed because it was a duplicate

    @property
    def holder(self) -> tuple[Location, tuple[Layer, ...], int]:
        return self.file, self.layers, self.offset

    @property
    def owns_last_layer(self) -> bool:
        """True for a zip member, which is compressed on its own."""
        return self.crc is not None

    @property
    def is_container(self) -> bool:
        return self.kind in CONTAINER_KINDS

    @property
    def readable(self) -> bool:
        return self.kind in (EntryKind.PHOTO, EntryKind.UNNAMED)


_SYSTEM_FILE = re.compile(
    r"/(\._|\.[^/]*\.ct2-partial$|(__MACOSX|@eaDir|\.(ct2|git|thumbnails|"
    r"AppleDouble|ipynb_checkpoints|@__thumb))(/|$))"
)
_RECYCLE_BIN = re.compile(
    r"/((?i:[#@.]recycle|\$recycle\.bin)|RECYCLER|\.Trash[^/]*|Network Trash Folder)(/|$)"
)
SNAPSHOT_DIRECTORY = re.compile(r"/([#.~]snapshots?|@Recently-Snapshot|\.zfs)(/|$)")
_CONTAINER_SUFFIX = re.compile(
    r"(?i)\.(?:(?P<tar>tar(?:\.(?:gz|bz2|xz|zst))?|tgz|tbz2?|txz|tzst)|(?P<zip>zip)|(?P<parquet>parquet))\Z"
)
_ARCHIVE_SUFFIXES = {".gz", ".bz2", ".xz", ".zst", ".7z", ".rar"}
_RAW_SUFFIXES = {".cr2", ".cr3", ".nef", ".arw", ".dng", ".raf", ".orf", ".rw2"}
_UNSUPPORTED_SUFFIXES = _RAW_SUFFIXES | {".psd", ".pdf"}


def classify_name(name: str) -> tuple[EntryKind, str]:
    """Returns the kind of the file `name`, and the cause if it is skipped."""
    if _SYSTEM_FILE.search(f"/{name}"):
        return EntryKind.SKIPPED, "a system file"
    if _RECYCLE_BIN.search(f"/{name}"):
        return EntryKind.SKIPPED, "in a recycle bin"
    if SNAPSHOT_DIRECTORY.search(f"/{name}"):
        return EntryKind.SKIPPED, "a file system snapshot"
    _, dot, suffix = name.rpartition("/")[2].lower().rpartition(".")
    suffix = dot + suffix if dot else ""
    if suffix in FORMAT_OF_SUFFIX:
        return EntryKind.PHOTO, ""
    if match := _CONTAINER_SUFFIX.search(name):
        return EntryKind(match.lastgroup), ""
    if suffix in _ARCHIVE_SUFFIXES:
        return EntryKind.SKIPPED, "an archive that ct2 does not read: unpack it, or use tar or zip"
    if suffix in _UNSUPPORTED_SUFFIXES:
        return EntryKind.SKIPPED, "a format that ct2 does not read: export it as TIFF"
    if re.fullmatch(r"\.[a-z_][a-z0-9_]*", suffix):
        return EntryKind.SKIPPED, NOT_A_PHOTO
    return EntryKind.UNNAMED, ""


def strip_container_suffix(name: str) -> str:
    """Returns the directory that a container stands for: `a` for `a.tar.gz` and for `a.zip`."""
    stem = os.path.splitext(name)[0]
    return os.path.splitext(stem)[0] if name[len(stem) :].lower() in _ARCHIVE_SUFFIXES else stem


def sanitize_name(name: str) -> str:
    """Removes `..` and leading slashes, and escapes non-UTF-8 bytes as %XX."""
    if name.isprintable() and "/." not in (padded := f"/{name}/") and "//" not in padded:
        return name  # fast path for the common case
    name = re.sub(r"[\udc80-\udcff\0]", lambda match: f"%{ord(match[0]) & 0xFF:02X}", name)
    parts = [part for part in name.split("/") if part not in ("", ".")]
    return "/".join("__" if part == ".." else part for part in parts) or "_"
