"""Renders a contact sheet of a finished batch from its output files."""

import tarfile
from collections.abc import Iterable

import numpy as np

from ct2.batch.job import Job, Outcome, Status
from ct2.batch.permissions import is_more_private
from ct2.batch.worker import get_sample_key
from ct2.color.lab import to_gray
from ct2.data.entry import Entry
from ct2.images.read import Photo
from ct2.images.sheet import create_thumbnail, render_contact_sheet
from ct2.storage import Location

_PHOTO_COUNT, _TILE_SIZE, _SAMPLE_SIZE = 18, 224, 1000
_MAX_FILE_BYTES = 64 << 20  # so that the driver does not decode the largest scans


def render_batch_sheet(
    job: Job, entries: Iterable[Entry], outcomes: Iterable[Outcome], manifest: Location
) -> bytes | None:
    """The sheet will be as readable as `manifest`, so it omits photos that are more private."""
    written = _sample_outcomes(o for o in outcomes if o.output and o.status != Status.KEPT)
    names = {outcome.name for outcome in written}
    by_name = {entry.name: entry for entry in entries if entry.name in names and entry.readable}
    written = [o for o in written if by_name[o.name].size <= _MAX_FILE_BYTES] or written[:1]
    count, pairs = min(_PHOTO_COUNT, len(written)), []
    for outcome in (written[index * len(written) // count] for index in range(count)):
        if is_more_private(by_name[outcome.name].file, manifest):
            continue
        page = next(Photo(_read_output(job, outcome)).iter_pages(min_side=_TILE_SIZE))
        stride = max(1, min(page.pixels.shape[:2]) // (4 * _TILE_SIZE))
        page.pixels = page.pixels[::stride, ::stride]
        page.alpha = None if page.alpha is None else page.alpha[::stride, ::stride]
        pixels = page.to_rgb8()[:, page.pixels.shape[1] // 2 if job.options.compare else 0 :]
        after = np.asarray(create_thumbnail(pixels, _TILE_SIZE))
        pairs.append((to_gray(after), after))  # colorizing keeps L*, so its gray is the input
    return render_contact_sheet(pairs, _TILE_SIZE) if pairs else None


def _sample_outcomes(outcomes: Iterable[Outcome]) -> list[Outcome]:
    """Returns up to `_SAMPLE_SIZE` evenly spaced outcomes, in one pass."""
    sample, stride = list[Outcome](), 1
    for index, outcome in enumerate(outcomes):
        if index % stride == 0:
            sample.append(outcome)
        if len(sample) > _SAMPLE_SIZE:
            sample, stride = sample[::2], 2 * stride
    return sample


def _read_output(job: Job, outcome: Outcome) -> bytes:
    path, key = job.destination / outcome.output, get_sample_key(outcome.name)
    if not job.photos_per_shard:
        return path.read()
    with path.open() as file:
        member = next(m for m in tarfile.TarFile(fileobj=file) if m.name.startswith(key))
    return path.read(member.offset_data, member.size)
