"""Decides which photo a path in a caption file, or a sidecar file, names."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ct2.data.entry import Entry, strip_container_suffix
from ct2.errors import UsageError
from ct2.storage import LocalPath


class _Rank(NamedTuple):
    """How well a path fits a photo. The lowest is the best."""

    is_partial: bool  # it is not the photo's whole name, which is relative to the source
    differs_in_case: bool
    lacks_suffix: bool = False
    path_index: int = 0  # in `_list_paths`


type _Candidates = dict[str, dict[int, _Rank]]  # by path, then by entry index
type _Photos = dict[int, Entry]  # only the candidates, so that memory grows with the captions


def match_paths(paths: Iterable[str], entries: Collection[Entry]) -> dict[str, int]:
    """Maps each path that names a photo to that entry's index.

    A path names a photo if it is the end of the photo's real path, with or without the suffix.
    Of several paths for one photo, the one with the most directories applies.
    """
    cleaned = {path: _clean_path(path) for path in paths}
    photos: _Photos = {}
    candidates = _find_candidates(cleaned, entries, photos)
    # If no path places a photo, the photos may have moved since the caption file was written.
    if all(
        "/" not in cleaned[path] and min(ranks.values()).is_partial
        for path, ranks in candidates.items()
    ):
        candidates |= _find_moved_candidates(cleaned, entries, photos)
    selected = {
        path: _select_photo(path, candidates[path], photos)
        for path in cleaned
        if path in candidates
    }
    scores = {
        path: (cleaned[path].count("/"), not candidates[path][index].differs_in_case)
        for path, index in selected.items()
    }
    best = {selected[path]: scores[path] for path in sorted(scores, key=scores.__getitem__)}
    return {path: index for path, index in selected.items() if scores[path] == best[index]}


def match_sidecars(sidecars: list[Entry], entries: Iterable[Entry]) -> dict[str, int]:
    """Maps the name of each sidecar, without `.txt`, to the index of the photo beside it."""
    by_path = {_fold_path(_get_real_path(s)[:-4]): list[tuple[int, str]]() for s in sidecars}
    photos: _Photos = {}
    for index, entry in enumerate(entries):
        for variant in _add_stem(_get_real_path(entry)) if entry.readable else ():
            if (key := _fold_path(variant)) in by_path:
                by_path[key].append((index, variant))
                photos[index] = entry
    matches = {}
    for sidecar in sidecars:
        name, path, ranks = sidecar.name[:-4], _get_real_path(sidecar)[:-4], {}
        for index, variant in by_path[_fold_path(path)]:
            photo = photos[index]
            # `a.zip` and `a/` may hold different photos under one name, and so may one tar.
            is_foreign = bool(photo.depth or sidecar.depth) and photo.file != sidecar.file
            if not (is_foreign and (photo.original_name or sidecar.original_name)):
                is_renamed = name not in _add_stem(photo.name)
                ranks[index] = _Rank(
                    is_foreign, variant != path, variant != _get_real_path(photo), is_renamed
                )
        if ranks:
            matches[name] = _select_photo(sidecar.name, ranks, photos)
    return matches


def describe_mismatch(paths: Iterable[str], entries: Iterable[Entry]) -> str:
    """Returns a remark on a path that has a photo's file name in another directory, if any."""
    by_name = {posixpath.basename(_clean_path(path)): path for path in paths}
    for entry in entries:
        if entry.readable and (path := by_name.get(posixpath.basename(entry.name))):
            return f"; {path} names another directory than that of {_get_real_path(entry)}"
    return ""


def _find_candidates(
    cleaned: dict[str, str], entries: Iterable[Entry], photos: _Photos
) -> _Candidates:
    """Also adds each candidate to `photos`."""
    by_key, candidates = defaultdict(list), defaultdict[str, dict[int, _Rank]](dict)
    for path, clean in cleaned.items():
        by_key[_fold_path(clean)].append(path)
    lengths = {key.count("/") + 1 for key in by_key}
    for index, entry in enumerate(entries):
        for path_index, photo_path in enumerate(_list_paths(entry) if entry.readable else ()):
            for variant in _add_stem(photo_path):
                parts = _fold_path(variant).split("/")
                for length in lengths:
                    for path in by_key.get("/".join(parts[-length:]), ()):
                        rank = _Rank(
                            path_index > 1 or length < len(parts),
                            not f"/{variant}".endswith(f"/{cleaned[path]}"),
                            variant != photo_path,
                            max(1, path_index),
                        )
                        candidates[path][index] = min(rank, candidates[path].get(index, rank))
                        photos[index] = entry
    return candidates


def _find_moved_candidates(
    cleaned: dict[str, str], entries: Iterable[Entry], photos: _Photos
) -> _Candidates:
    """Matches paths that end with a photo's name, and agree in at least one directory.

    `/old/scans/a.jpg` matches `/new/scans/a.jpg`, unless `/old/scans` exists.
    """
    by_tail = defaultdict(list)
    for path, clean in cleaned.items():
        parts = _fold_path(clean).split("/")
        for start in range(1, len(parts)):
            by_tail["/".join(parts[start:])].append((path, "/".join(clean.split("/")[:start])))
    # By the number of directories that agree above the photo's name, then by the path's prefix.
    moves = defaultdict[int, dict[str, _Candidates]](lambda: defaultdict(lambda: defaultdict(dict)))
    for index, entry in enumerate(entries):
        real_path, name_length = _get_real_path(entry), entry.name.count("/") + 1
        is_known = real_path != entry.name
        for variant in _add_stem(real_path) if entry.readable else ():
            parts = _fold_path(variant).split("/")
            for length in range(max(name_length, 1 + is_known), len(parts) + 1):
                for path, prefix in by_tail.get("/".join(parts[-length:]), ()):
                    rank = _Rank(True, False, variant != real_path)
                    moves[length - name_length][prefix][path][index] = rank
                    photos[index] = entry
    if not moves:
        return {}
    (candidates, *others) = moves[max(moves)].values()
    path, ranks = next(iter(candidates.items()))
    photo = photos[next(iter(ranks))]
    if others:
        raise UsageError(
            f"the caption file has paths in several directories, such as {path} and "
            f"{next(iter(others[0]))}, and none is that of {_get_real_path(photo)}"
        )
    return {} if _names_another_directory(cleaned[path], photo) else candidates


def _names_another_directory(path: str, photo: Entry) -> bool:
    """Tells whether the directory of `path` exists, relative to any directory above the photo."""
    roots = Path(photo.file.path).parents if isinstance(photo.file, LocalPath) else ()
    return any(os.path.isdir(root / posixpath.dirname(path)) for root in roots)


def _select_photo(path: str, ranks: dict[int, _Rank], photos: _Photos) -> int:
    best = min(ranks.values())
    first, *others = sorted(
        (index for index, rank in ranks.items() if rank == best),
        key=lambda index: bool(photos[index].original_name),
    )
    for other in others:  # a renamed duplicate of the same path is named by its new name
        paths = _get_real_path(photos[first]), _get_real_path(photos[other])
        if paths[0] != paths[1]:
            raise UsageError(f"the caption name {path} matches both {paths[0]} and {paths[1]}")
    return first


def _list_paths(entry: Entry) -> Iterator[str]:
    """Yields the entry's two names, and then each spelling of its real path."""
    yield entry.name
    yield entry.original_name
    yield (real_path := _get_real_path(entry))
    if entry.depth:
        directory = strip_container_suffix(entry.file.path)
        yield entry.file.path + real_path.removeprefix(directory)
    elif (target := entry.file.resolve()) != entry.file:
        yield target.path


def _get_real_path(entry: Entry) -> str:
    """Returns the absolute path, with each container as a directory."""
    name = entry.original_name or entry.name
    if not entry.depth:
        return name if entry.offset else entry.file.path  # a photo in a dataset has only its name
    # A member's name starts with the end of the container's path, unless that is the source.
    directory, parts = strip_container_suffix(entry.file.path), name.split("/")
    for length in range(len(parts) - 1, 0, -1):
        if f"/{directory}".endswith("/" + "/".join(parts[:length])):
            return "/".join([directory, *parts[length:]])
    return f"{directory}/{name}"


def _add_stem(path: str) -> set[str]:
    return {path, os.path.splitext(path)[0]} - {""}


def _clean_path(path: str) -> str:
    """Removes a URI scheme, `.`, `..` and the leading slash."""
    path = re.sub(r"^\w+://", "", path.replace("\\", "/"))
    return posixpath.normpath(f"/{path}").lstrip("/")


def _fold_path(path: str) -> str:
    return unicodedata.normalize("NFKC", path).casefold().replace("\\", "/")
