"""Finds the file names that collide, and renames them."""

import os
import re
import unicodedata
from collections.abc import Callable

from ct2.images.formats import FORMAT_OF_SUFFIX

_SUFFIXES = sorted(FORMAT_OF_SUFFIX, key=len, reverse=True)
_NUMBER_OR_SUFFIX = re.compile(rf"~\d+|\.(?:{'|'.join(suffix[1:] for suffix in _SUFFIXES)})")


def fold_name(name: str) -> str:
    """Equates the names that denote one file on Windows, on macOS or on a network share."""
    return unicodedata.normalize("NFC", name).casefold()


def get_collision_key(name: str) -> str:
    """Equates `a.jpg` with every name that it or its output may get, such as `A~2.jpg.png`.

    Names with different keys never affect each other, so they can be assigned separately.
    """
    return _NUMBER_OR_SUFFIX.sub("", fold_name(name))


def deduplicate_names(names: list[str], key: Callable[[str], str] = str) -> list[str]:
    """Renames duplicates under `key`: the second `a.jpg` becomes `a~2.jpg`."""
    reserved, counters, result = set(map(key, names)), dict[str, int](), []
    if len(reserved) == len(names):
        return names
    for name in names:
        name_key = key(name)
        if name_key in counters:
            stem, suffix = os.path.splitext(name)
            while key(name) in reserved:
                counters[name_key] += 1
                name = f"{stem}~{counters[name_key]}{suffix}"
            reserved.add(key(name))
        counters.setdefault(name_key, 1)
        result.append(name)
    return result
