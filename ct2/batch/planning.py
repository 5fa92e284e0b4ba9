"""Lists a batch's outputs, and finds the ones that are already finished."""

from collections.abc import Collection, Iterable, Iterator
from itertools import groupby, tee
from operator import attrgetter

from ct2.batch.codecs import OUTPUT_CODEC
from ct2.batch.job import Job, Outcome, Output, Result, Status
from ct2.batch.matching import DestinationState, match_outputs
from ct2.batch.options import BatchOptions
from ct2.batch.ownership import adopt_receipt, build_reused_result, is_reusable
from ct2.batch.receipts import Receipt
from ct2.batch.results import Results
from ct2.batch.selection import OWN_OUTPUT_CAUSE
from ct2.captions.pairs import COLORLESS_WARNING, is_colorless
from ct2.console import print_message
from ct2.data.captioned import iter_captioned_entries
from ct2.data.entry import Entry, EntryKind
from ct2.data.entry_codec import ENTRY_CODEC
from ct2.data.sources import UNREADABLE_PREFIX, chunk_entries
from ct2.data.spool import HashedSet, Spool

_STATUS_OF_KIND = {EntryKind.BROKEN: Status.FAILED, EntryKind.SKIPPED: Status.SKIPPED}


def attach_captions(entries: Collection[Entry], options: BatchOptions) -> Collection[Entry]:
    if options.captions:
        return Spool(ENTRY_CODEC, iter_captioned_entries(entries, options.captions))
    if not (caption := options.caption):
        return entries
    if is_colorless(caption):
        print_message(f"the caption {COLORLESS_WARNING}")
    return Spool(ENTRY_CODEC, (entry._replace(caption=caption) for entry in entries))


def get_shard_name(index: int) -> str:
    return f"colorized-{index:06d}.tar"


def plan_outputs(
    job: Job, entries: Collection[Entry], output_name: str | None = None
) -> tuple[Spool[Output], Results, Spool[Receipt]]:
    """Returns the outputs to write, the other results, and the destination's receipts.

    The outputs keep the order of `entries`. `output_name` is for a single photo.
    """
    outputs, results = Spool(OUTPUT_CODEC), Results()

    def iter_photos() -> Iterator[Entry]:
        for entry in entries:
            if entry.readable:
                yield entry
            else:
                status = _STATUS_OF_KIND[entry.kind]
                results.add_outcome(Outcome(entry.name, status, "", entry.cause))

    if job.photos_per_shard:
        groups = enumerate(chunk_entries(iter_photos(), job.photos_per_shard))
        drafts = (Output(get_shard_name(index), group, [], "") for index, group in groups)
    else:
        drafts = (Output(output_name or "", [photo], [], "") for photo in iter_photos())
    matches, state = match_outputs(job, drafts)
    input_files = _find_inputs_in_destination(entries, state)
    for index, output in matches:
        if not output.existing_stamp:
            outputs.insert(index, output)
        elif (
            input_files and str((target := job.destination / output.name).resolve()) in input_files
        ):
            cause = f"{target} is an input, and is never overwritten"
            results.add_result(output.build_failure(cause))
        elif result := _find_unchanged_result(job, output):
            results.add_result(result)
        else:
            outputs.insert(index, output)
    return outputs, results, state.receipts


def chunk_outputs(
    job: Job, outputs: Collection[Output], worker_count: int, max_size: int
) -> Iterator[list[Output]]:
    """Yields chunks that amortize a task's overhead, but still balance the workers."""
    if job.photos_per_shard:
        yield from ([output] for output in outputs)
        return
    size = min(max(max_size, job.predictor_info.batch_size), len(outputs) // (4 * worker_count))
    ahead, remaining = tee(outputs)
    for chunk in chunk_entries((output.entries[0] for output in ahead), size or 1, 64 << 20):
        yield [next(remaining) for _ in chunk]


def _find_inputs_in_destination(entries: Iterable[Entry], state: DestinationState) -> HashedSet:
    """A file has one stamp under any path, so only the inputs with an existing stamp are resolved."""
    if not (stamps := HashedSet(stamp for _, stamp in state.stamps)):
        return stamps
    candidates = (e for e in entries if e.stamp in stamps and e.cause != OWN_OUTPUT_CAUSE)
    return HashedSet(str(file.resolve()) for file, _ in groupby(candidates, attrgetter("file")))


def _find_unchanged_result(job: Job, output: Output) -> Result | None:
    """Compares only stamps. If they differ, a worker compares the hashes."""
    expected = output.source_stamp, output.existing_stamp
    for receipt in output.receipts:
        # A shard's unreadable photo may have become readable without a change of its stamp.
        if any(cause.startswith(UNREADABLE_PREFIX) for *_, cause in receipt.uncolorized):
            continue
        if (receipt.source_stamp, receipt.output_stamp) == expected and is_reusable(job, receipt):
            adopted = adopt_receipt(job, output, receipt)
            # Files of two sources have one stamp if their sizes and their times are equal.
            if receipt.origin in ("", adopted.origin):
                return build_reused_result(job, output, adopted)
    return None
