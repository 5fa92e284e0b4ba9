"""Builds the entries of a container's members."""

from ct2.data.entry import Entry, EntryKind, classify_name, sanitize_name, strip_container_suffix

SPECIAL_FILE = "a link or a special file"


def build_member(container: Entry, path: str, offset: int, size: int) -> Entry:
    """Names the member as if the container were a directory. `offset` is in `container.layers`."""
    name = sanitize_name(f"{strip_container_suffix(container.name)}/{path}".replace("\\", "/"))
    kind, cause = classify_name(name)
    origin, depth = (container.file, container.stamp), container.depth + 1
    return Entry(name, *origin, offset, size, kind, cause, depth=depth, layers=container.layers)


def mark_entry(entry: Entry, kind: EntryKind, cause: str) -> Entry:
    name = entry.name or sanitize_name(entry.file.name)
    return entry._replace(name=name, kind=kind, cause=cause)
