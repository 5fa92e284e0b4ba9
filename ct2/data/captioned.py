"""Matches captions to photos, and reports the unused captions."""

import json
from collections.abc import Collection, Iterable, Iterator
from itertools import accumulate, zip_longest
from typing import NamedTuple

from ct2.captions.files import BESIDE, decode_text, read_captions, read_pairs
from ct2.captions.pairs import COLORLESS_WARNING, Caption, is_colorless
from ct2.captions.words import CaptionError, normalize_caption, split_words
from ct2.console import print_message
from ct2.data import sources
from ct2.data.entry import NOT_A_PHOTO, Entry, EntryKind
from ct2.data.photo_paths import describe_mismatch, match_paths, match_sidecars
from ct2.errors import CT2Error, UsageError
from ct2.storage import parse_location

NO_PHOTO = "a caption without a photo"


class UnusedCaption(NamedTuple):
    name: str
    caption: str
    cause: str


def get_captions_stamp(captions: str | None, files: Iterable[Entry]) -> str | None:
    """Returns a string that changes whenever a caption changes."""
    if captions == BESIDE:
        sidecars = [file._replace(kind=EntryKind.PHOTO) for file in _find_sidecars(files)]
        return sources.fingerprint_entries(sidecars)
    info = parse_location(captions).get_info() if captions else None
    if captions and not info:
        raise UsageError(f"{captions} is not a file")
    return info.stamp if info else None


def attach_first_captions(entries: list[Entry], captions: str) -> list[Entry]:
    return list(iter_captioned_entries(entries, captions))


def iter_captioned_entries(entries: Collection[Entry], captions: str) -> Iterator[Entry]:
    """Gives each entry its first caption. An unmatched caption becomes a SKIPPED entry."""
    table, matches = _match_captions(captions, entries)
    if not matches:
        remark = "" if captions == BESIDE else describe_mismatch(table, entries)
        raise UsageError(f"no file name in {captions} matches a photo{remark}")
    selected = {index: table[name][0] for name, index in reversed(matches.items())}
    if uncaptioned_count := sum(entry.readable for entry in entries) - len(selected):
        print_message(f"{uncaptioned_count:,} photos have no caption; using the default colors")
    if multiple_count := sum(len(table[name]) > 1 for name in matches):
        print_message(f"{multiple_count:,} photos have multiple captions; the first is used")
    if colorless_count := sum(map(is_colorless, selected.values())):
        print_message(f"for {colorless_count:,} photos, the caption {COLORLESS_WARNING}")
    yield from (entry._replace(caption=selected.get(i, "")) for i, entry in enumerate(entries))
    file, unmatched = next(iter(entries)).file, (name for name in table if name not in matches)
    yield from (Entry(name, file, "", 0, 0, EntryKind.SKIPPED, NO_PHOTO) for name in unmatched)


def match_training_captions(
    entries: list[Entry], captions: str, pairs: str | None
) -> tuple[list[str], list[UnusedCaption]]:
    """Returns each entry's valid captions as JSON, and the unused captions."""
    table, matches = _match_captions(captions, entries)
    annotations = read_pairs(parse_location(pairs)) if pairs else {}
    matched: list[list[Caption]] = [[] for _ in entries]
    unused = []
    for name, texts in table.items():
        if len(annotations.get(name, texts)) != len(texts):
            raise UsageError(f"{pairs}: expected a pair list for each caption of {name}")
        for text, text_pairs in zip_longest(texts, annotations.get(name, ())):
            try:
                if name not in matches:
                    raise CaptionError(NO_PHOTO)
                matched[matches[name]].append(_parse_caption(text, text_pairs))
            except CaptionError as error:
                unused.append(UnusedCaption(name, text, str(error)))
    return [json.dumps(items) if items else "" for items in matched], unused


def unpack_captions(packed: str) -> list[Caption]:
    return [Caption(*fields) for fields in json.loads(packed or "[]")]


def get_first_caption(packed: str) -> str:
    return unpack_captions(packed)[0].text if packed else ""


def has_color_pair(packed: str) -> bool:
    return any(caption.pairs for caption in unpack_captions(packed))


def _parse_caption(text: str, pairs: list[tuple[int, int]] | None) -> Caption:
    words = normalize_caption(text)
    if pairs is None:
        return Caption.from_text(words)
    # L-CoDer indexes whitespace-separated words: map `t-shirt` to its last part, `shirt`.
    ends = list(accumulate(len(split_words(word)) for word in text.split()))
    if not all(0 < index <= len(ends) and ends[index - 1] for pair in pairs for index in pair):
        raise CaptionError(f"word index out of range: {pairs} for {len(ends)} words")
    return Caption(words, [(ends[o - 1] - 1, ends[c - 1] - 1) for o, c in pairs], "file")


def _match_captions(
    captions: str, entries: Collection[Entry]
) -> tuple[dict[str, list[str]], dict[str, int]]:
    """Returns the captions of each name, and the entry index of each name that has a photo."""
    if captions != BESIDE:
        table = read_captions(parse_location(captions))
        return table, match_paths(table, entries)
    files, table = _find_sidecars(entries), {}
    for file, data in zip(files, sources.read_entries(files), strict=True):
        if not isinstance(data, bytes):
            raise CT2Error(f"{file.name}: {data}")
        text = decode_text(data, file.name)
        if lines := [line for line in text.splitlines() if line.strip()]:
            table[file.name[:-4]] = lines
    return table, match_sidecars([file for file in files if file.name[:-4] in table], entries)


def _find_sidecars(entries: Iterable[Entry]) -> list[Entry]:
    return [e for e in entries if e.name.lower().endswith(".txt") and e.cause == NOT_A_PHOTO]
