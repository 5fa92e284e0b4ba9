"""Encodes entries for spools. Unlike `entry_rows`, it does not import pyarrow, which is slow."""

from typing import Any

from ct2.data.entry import Entry, EntryKind, Layer
from ct2.data.spool import Codec
from ct2.storage import location_from_uri

_KINDS = {kind.value: kind for kind in EntryKind}


def _encode_values(entry: Entry) -> tuple[Any, ...]:
    layers = tuple(layer[:] for layer in entry.layers)  # a slice is a plain tuple
    return (
        entry.name,
        entry.file.to_uri(),
        entry[2:5],
        entry.kind.value,
        entry[6:10],
        layers,
        entry[11:],
    )


def _decode_values(values: tuple[Any, ...]) -> Entry:
    name, uri, span, kind, details, layers, rest = values
    layers = layers and tuple(map(Layer._make, layers))
    return Entry._make((name, location_from_uri(uri), *span, _KINDS[kind], *details, layers, *rest))


ENTRY_CODEC = Codec(_encode_values, _decode_values)
