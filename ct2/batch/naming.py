"""Names the outputs of a tree. A photo keeps the name that an earlier run gave it."""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import count

from ct2.batch.receipts import ReceiptIndex
from ct2.batch.selection import compute_source_id
from ct2.data.entry import Entry
from ct2.data.names import deduplicate_names, fold_name
from ct2.data.sources import fingerprint_entries
from ct2.images.formats import FORMAT_OF_SUFFIX, get_format

_DECORATION = re.compile(rf"(~\d+|{'|'.join(map(re.escape, FORMAT_OF_SUFFIX))}){{0,4}}$")


def propose_names(photos: list[Entry], suffix: str | None) -> list[str]:
    """With a new `suffix`, `a.jpg` becomes `a.png`, or `a.jpg.png` if `a.tif` also exists."""
    names = [photo.name for photo in photos]
    if suffix:
        renamed = [(os.path.splitext(n)[0] if get_format(n) else n) + suffix for n in names]
        counts = Counter(map(fold_name, renamed))
        names = [
            new if counts[fold_name(new)] == 1 or new == old else old + suffix
            for old, new in zip(names, renamed, strict=True)
        ]
    else:  # a DNG is written as TIFF
        names = [f"{name}.tif" if name.lower().endswith(".dng") else name for name in names]
    return deduplicate_names(names, fold_name)


def assign_names(photos: list[Entry], proposed: list[str], receipts: ReceiptIndex) -> list[str]:
    """Returns each photo's earlier name, or else a name that belongs to no other photo."""
    names = _find_earlier_names(photos, proposed, receipts) if receipts else {}
    owners = defaultdict[str, set[str]](set)
    for output, group in receipts.items() if len(names) < len(photos) else ():
        owners[fold_name(output)] |= {r.source_name for r in group if r.source_name}
    used, displaced = set(map(fold_name, names.values())), []
    for index, (photo, name) in enumerate(zip(photos, proposed, strict=True)):
        if index in names:
            continue
        key = fold_name(name)
        if key in used or (owners.get(key) and posixpath.basename(photo.name) not in owners[key]):
            displaced.append(index)
        else:
            names[index] = name
            used.add(key)
    for index in displaced:
        for name in _iter_alternatives(photos[index].name, proposed[index]):
            if (key := fold_name(name)) not in used and key not in owners:
                names[index] = name
                used.add(key)
                break
    return [names[index] for index in range(len(photos))]


def _find_earlier_names(
    photos: list[Entry], proposed: list[str], receipts: ReceiptIndex
) -> dict[int, str]:
    """Matches by location first, and then by file name, which survives moving the source."""
    names, source_ids = dict[int, str](), list(map(compute_source_id, photos))
    for index, name in enumerate(proposed):  # the common case needs no further index
        if any(receipt.source_id == source_ids[index] for receipt in receipts.get(name, ())):
            names[index] = name
    if len(names) == len(photos):
        return names
    used, outputs = set(names.values()), dict[tuple[str, str], str]()
    for output in receipts.keys() - used:
        for receipt in receipts[output]:
            for identity in (receipt.source_id or receipt.source_stamp, receipt.source_name):
                key = _get_family(output), identity
                outputs[key] = min(output, outputs.get(key, output))
    for get_identity in (
        source_ids.__getitem__,
        lambda index: fingerprint_entries([photos[index]]),  # a version 1 receipt has no id
        lambda index: posixpath.basename(photos[index].name),
    ):
        for index, name in enumerate(proposed if outputs else ()):
            if index not in names:
                earlier = outputs.get((_get_family(name), get_identity(index)))
                if earlier and earlier not in used:
                    names[index] = earlier
                    used.add(earlier)
    return names


def _iter_alternatives(source_name: str, name: str) -> Iterator[str]:
    stem, suffix = os.path.splitext(name)
    if not source_name.endswith(suffix):
        yield source_name + suffix
    yield from (f"{stem}~{number}{suffix}" for number in count(2))


def _get_family(name: str) -> str:
    """Equates the alternatives for one output: `a.png`, `a.jpg.png` and `a~2.png`."""
    stem, suffix = os.path.splitext(fold_name(name))
    return _DECORATION.sub("", stem, count=1) + suffix
