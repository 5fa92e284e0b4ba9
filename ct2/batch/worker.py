"""Writes a chunk of outputs: reads, decodes, colorizes and encodes. A bad photo fails alone."""

import hashlib
import io
import tarfile
import time
from collections import deque
from collections.abc import Collection, Iterator
from itertools import chain, islice, repeat
from pathlib import Path
from typing import BinaryIO

from ct2.batch import ownership, staging
from ct2.batch.job import Job, Output, Result, Status
from ct2.batch.receipts import Receipt, hash_output
from ct2.batch.selection import OWN_OUTPUT_CAUSE
from ct2.captions.words import CaptionError, normalize_caption
from ct2.data.entry import Entry, EntryKind
from ct2.data.shards import add_sample
from ct2.data.sources import read_entries
from ct2.errors import CT2Error, PhotoError
from ct2.images.color_detection import has_real_colors
from ct2.images.formats import FORMAT_OF_SUFFIX, SUFFIXES, get_format
from ct2.images.page import Page
from ct2.images.provenance import is_colorized
from ct2.images.read import Photo, UnknownFormatError
from ct2.images.write import check_page_count, write_photo
from ct2.inference.pipeline import Attempt, Predictor, Request, colorize_pages, unwrap_result
from ct2.storage import LocalPath, parse_location

_COMMIT_INTERVAL = 1.0  # seconds; a kill loses at most this much work
_COLOR_CAUSE = "it has real colors; the recolor option replaces them"
type _Pages = Iterator[Attempt[Page]]


class _OwnOutputError(PhotoError):
    """A file in a tree has ct2's XMP mark."""


class _InputPhoto:
    """Decodes a photo's pages on demand, and encodes the resulting pages."""

    def __init__(self, job: Job, entry: Entry, data: Attempt[bytes]) -> None:
        self.output_format, self.page_count, self._color_page_count = "", 1, 0
        self.requests: Iterator[Attempt[Request]]  # exactly `page_count`
        try:
            self._data, suffix = unwrap_result(data), job.options.suffix
            photo = Photo(self._data)
            output_format = FORMAT_OF_SUFFIX[suffix] if suffix else photo.format
            check_page_count(photo.page_count, photo.format, output_format)
            caption = normalize_caption(entry.caption) if entry.caption else None
        except (CT2Error, MemoryError) as error:
            self.requests = iter([error])
        else:
            self.output_format, self.page_count = output_format, photo.page_count
            self._is_copyable = output_format == photo.format
            self.requests = self._decode_pages(job, photo, caption)

    def encode_pages(self, pages: _Pages, file: BinaryIO) -> bool:
        """Returns True if every page has real colors. Such a file is copied byte for byte."""
        first = [unwrap_result(next(pages))]  # popped below, so that the writer can free it
        if not (self._color_page_count == self.page_count and self._is_copyable):
            remaining = map(unwrap_result, pages)
            write_photo(chain(map(first.pop, [0]), remaining), self.output_format, file)
        deque(pages, maxlen=0)
        if (is_kept := self._color_page_count == self.page_count) and self._is_copyable:
            file.seek(0)
            file.truncate()
            file.write(self._data)
        return is_kept

    def _decode_pages(
        self, job: Job, photo: Photo, caption: str | None
    ) -> Iterator[Attempt[Request]]:
        pages = photo.iter_pages()
        for index in range(photo.page_count):
            try:
                yield self._build_request(job, next(pages), caption)
            except (PhotoError, MemoryError) as error:
                yield from repeat(error, photo.page_count - index)
                return

    def _build_request(self, job: Job, page: Page, caption: str | None) -> Request:
        if job.selection.walks_tree and is_colorized(page.metadata):
            raise _OwnOutputError
        if not job.recolors and has_real_colors(page):
            self._color_page_count += 1
            return page, None
        return page, job.options.model_copy(update={"caption": caption})


def write_outputs(job: Job, outputs: Collection[Output], predictor: Predictor) -> list[Result]:
    results, pending = list[Result](), list[tuple[Output, Receipt, list[_InputPhoto]]]()
    all_data = read_entries(entry for output in outputs for entry in output.entries)
    for output in outputs:
        contents = [(entry, next(all_data)) for entry in output.entries]
        match _check_output(job, output, [data for _, data in contents]):
            case Result() as result:
                results.append(result)
            case receipt:
                pending.append((output, receipt, [_InputPhoto(job, *each) for each in contents]))

    requests = chain.from_iterable(photo.requests for *_, photos in pending for photo in photos)
    pages, staged = colorize_pages(requests, predictor), list[staging.StagedFile]()
    deadline = time.monotonic() + _COMMIT_INTERVAL
    try:
        for output, receipt, photos in pending:
            match _stage_file(job, output, receipt, photos, pages):
                case Result() as failure:
                    results.append(failure)
                case file:
                    staged.append(file)
            if time.monotonic() > deadline:
                results += staging.commit_files(job, staged)
                staged, deadline = [], time.monotonic() + _COMMIT_INTERVAL
        return results + staging.commit_files(job, staged)
    finally:
        for file in staged:
            file.path.unlink(missing_ok=True)


def get_sample_key(name: str) -> str:
    """WebDataset ends a key at its first dot, so the key is a hash and the JSON has the name."""
    return hashlib.sha256(name.encode()).hexdigest()[:32]


def _check_output(job: Job, output: Output, contents: list[Attempt[bytes]]) -> Result | Receipt:
    """Returns the receipt to write, or a result if the existing file is current or protected."""
    absent = {
        row[0]
        for earlier in output.receipts
        for row in earlier.uncolorized
        if row[1] == Status.FAILED
    }
    for entry, data in zip(output.entries, contents, strict=True):
        if isinstance(data, Exception) and not job.photos_per_shard:
            return _build_failure(output, data)
        if isinstance(data, Exception) and output.existing_stamp and entry.name not in absent:
            return output.build_failure(f"replacing {output.name} would lose {entry.name}: {data}")
    readable = [data if isinstance(data, bytes) else b"" for data in contents]
    receipt, target = ownership.create_receipt(job, output, readable), job.destination / output.name
    if not output.existing_stamp:
        return ownership.mark_correction(job, output, receipt, None)
    try:
        staging.get_temporary_path(job, output).unlink(missing_ok=True)
        output_hash = hash_output(target) if output.receipts else None
        matches = [earlier for earlier in output.receipts if earlier.output_hash == output_hash]
        earlier = max(matches, key=lambda r: (r.correction, r.selection_id), default=None)
        for each in matches:
            if ownership.is_reusable(job, each) and each.source_hash == receipt.source_hash:
                if isinstance(target, LocalPath):  # the source's permissions may have changed
                    staging.restrict_output(job, output, Path(target.path))
                stamp = staging.get_current_stamp(job, output)
                each = each._replace(output_stamp=stamp, content_hash=receipt.content_hash)
                adopted = ownership.adopt_receipt(job, output, each)
                return ownership.build_reused_result(job, output, adopted)
        if staging.get_current_stamp(job, output) != output.existing_stamp:
            return output.build_failure(staging.CONCURRENT_CHANGE_CAUSE)
        protection = ownership.find_protection(job, output, receipt, earlier, readable)
    except OSError as error:
        return _build_failure(output, error)
    return protection or ownership.mark_correction(job, output, receipt, earlier)


def _stage_file(
    job: Job, output: Output, receipt: Receipt, photos: list[_InputPhoto], pages: _Pages
) -> staging.StagedFile | Result:
    """Encodes an output into a temporary file. It always consumes that output's `pages`."""
    pages = islice(pages, sum(photo.page_count for photo in photos))
    try:
        with staging.open_temporary_file(job, output) as (path, file):
            if job.photos_per_shard:
                receipt = receipt._replace(uncolorized=_encode_shard(output, photos, pages, file))
            elif photos[0].encode_pages(pages, file):
                receipt = receipt._replace(uncolorized=[["", Status.KEPT, _COLOR_CAUSE]])
            file.flush()
            receipt = receipt._replace(output_hash=hash_output(parse_location(path)))
    except staging.DiskFullError:
        raise
    except Exception as error:
        deque(pages, maxlen=0)
        return _build_failure(output, error)
    if not job.photos_per_shard and get_format(output.name) != photos[0].output_format:
        receipt = receipt._replace(job_key=job.compute_key(is_misnamed=True))
    return staging.StagedFile(output, receipt, path)


def _encode_shard(
    output: Output, photos: list[_InputPhoto], pages: _Pages, file: BinaryIO
) -> list[list[str]]:
    """Returns the name, status and cause of each photo that the shard lacks or holds uncolorized."""
    uncolorized = []
    with tarfile.open(fileobj=file, mode="w") as tar:
        for entry, photo in zip(output.entries, photos, strict=True):
            buffer, photo_pages = io.BytesIO(), islice(pages, photo.page_count)
            try:
                if photo.encode_pages(photo_pages, buffer):
                    uncolorized.append([entry.name, Status.KEPT, _COLOR_CAUSE])
            except (PhotoError, CaptionError, ValueError) as error:
                deque(photo_pages, maxlen=0)
                uncolorized.append([entry.name, *_classify_error(entry, error)])
            else:
                key, suffix = get_sample_key(entry.name), SUFFIXES[photo.output_format][0]
                add_sample(tar, key, suffix, buffer.getvalue(), {"name": entry.name})
    return uncolorized


def _build_failure(output: Output, error: Exception) -> Result:
    status, cause = _classify_error(output.entries[0], error)
    return output.build_failure(cause, status)


def _classify_error(entry: Entry, error: Exception) -> tuple[str, str]:
    if isinstance(error, _OwnOutputError):
        return Status.SKIPPED, OWN_OUTPUT_CAUSE
    if entry.kind is EntryKind.UNNAMED and isinstance(error, UnknownFormatError):
        return Status.SKIPPED, "not a photo"
    if isinstance(error, MemoryError):
        return Status.FAILED, "out of memory"
    cause = str(error) if isinstance(error, CT2Error | OSError) else repr(error)
    return Status.FAILED, cause.encode(errors="backslashreplace").decode()  # Arrow needs UTF-8
