"""A batch job, its outputs, and their results."""

import hashlib
import json
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cached_property
from typing import Any, NamedTuple

from ct2.batch.options import BatchOptions
from ct2.batch.receipts import Receipt
from ct2.batch.selection import Selection
from ct2.data.entry import Entry
from ct2.data.sources import fingerprint_entries
from ct2.images.formats import FORMAT_OF_SUFFIX
from ct2.inference.options import ALGORITHM_VERSION, ColorizeOptions
from ct2.inference.pipeline import PredictorInfo
from ct2.storage import Location


class Status(StrEnum):
    NEW = auto()
    REPLACED = auto()
    UNCHANGED = auto()
    KEPT = auto()  # a color photo that was passed through, or an output that was left alone
    FAILED = auto()
    SKIPPED = auto()


@dataclass(frozen=True)
class Job:
    destination: Location
    selection: Selection
    predictor_info: PredictorInfo
    options: BatchOptions
    photos_per_shard: int | None = None  # None mirrors the source tree instead of writing shards

    @property
    def recolors(self) -> bool:
        return self.options.recolor or self.selection.is_one_photo

    @cached_property
    def custom_options(self) -> dict[str, Any]:
        """The non-default options, except the caption, which is part of each source stamp."""
        names = ColorizeOptions.model_fields.keys() - {"caption"}
        values = self.options.model_dump(mode="json", include=names, exclude_defaults=True)
        if self.options.size == self.predictor_info.default_size:
            del values["size"]
        return values

    def compute_key(self, is_misnamed: bool = False, model_digest: str = "") -> str:
        """Hashes the model and `custom_options`, so adding an option invalidates no receipt.

        In a tree, an output's name implies its format, unless the file `is_misnamed`.
        """
        format = self.options.suffix if self.photos_per_shard else is_misnamed
        digest = model_digest or self.predictor_info.model_digest
        parts = [ALGORITHM_VERSION, digest, self.custom_options, format]
        return _hash_text(json.dumps(parts, sort_keys=True))

    @cached_property
    def keys(self) -> frozenset[str]:
        """The keys of the receipts that have this job's settings."""
        return self.earlier_keys | self._compute_keys(self.predictor_info.model_digest)

    @cached_property
    def earlier_keys(self) -> frozenset[str]:
        """Those of `keys` that belong to earlier releases of the model."""
        return frozenset().union(*map(self._compute_keys, self.predictor_info.earlier_digests))

    def _compute_keys(self, digest: str) -> set[str]:
        """Includes the keys of format version 1."""
        options, info = self.options, self.predictor_info
        keys = {self.compute_key(False, digest), self.compute_key(not options.suffix, digest)}
        v1_names = {"size", "saturation", "compare"}
        if ALGORITHM_VERSION == 1 and self.custom_options.keys() <= v1_names:
            size = options.size or info.default_size
            values = size, info.patch_size, options.saturation, options.compare
            suffixes = [options.suffix] if self.photos_per_shard else [None, *FORMAT_OF_SUFFIX]
            keys |= {_hash_text(repr((digest, values, each))) for each in suffixes}
        return keys


class Outcome(NamedTuple):
    """What happened to one input file."""

    name: str
    status: str
    output: str = ""
    cause: str = ""


class Result(NamedTuple):
    outcomes: list[Outcome]
    receipt: Receipt | None = None


class Output(NamedTuple):
    """One file to write: a photo, or a shard of photos."""

    name: str
    entries: list[Entry]
    receipts: list[Receipt]  # the candidates for describing the existing file
    existing_stamp: str  # of that file when `receipts` were read; empty if there was none

    @property
    def source_stamp(self) -> str:
        return fingerprint_entries(self.entries)

    def build_failure(self, cause: str, status: str = Status.FAILED) -> Result:
        return Result([Outcome(entry.name, status, "", cause) for entry in self.entries])

    def build_result(self, receipt: Receipt, status: Status, cause: str = "") -> Result:
        """Gives `status` to each entry, except those that `receipt` lists as uncolorized."""
        exceptions, outcomes = {name: rest for name, *rest in receipt.uncolorized}, []
        for entry in self.entries:
            kind, reason = exceptions.get(entry.name) or exceptions.get("") or (status, cause)
            output = "" if kind in (Status.FAILED, Status.SKIPPED) else self.name
            outcomes.append(Outcome(entry.name, kind, output, reason))
        return Result(outcomes, receipt)


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
