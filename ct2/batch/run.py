"""Runs a batch from planning to compaction, on threads or on a cluster."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator

from ct2.batch.codecs import OUTPUT_CODEC
from ct2.batch.destination import lock_destination
from ct2.batch.job import Job, Outcome, Output, Result
from ct2.batch.matching import match_outputs
from ct2.batch.planning import plan_outputs
from ct2.batch.receipts import Receipt, compact_receipts, hash_output, index_receipts
from ct2.batch.results import Results
from ct2.batch.staging import CONCURRENT_CHANGE_CAUSE
from ct2.console import track_progress
from ct2.data.entry import Entry
from ct2.data.spool import Spool

type Writer = Callable[[Collection[Output]], Iterable[Result]]


def run_batch(
    job: Job, entries: Collection[Entry], write_outputs: Writer, output_name: str | None = None
) -> Collection[Outcome]:
    """Returns one outcome per entry, sorted by name."""
    with lock_destination(job.destination):
        return run_locked_batch(job, entries, write_outputs, "colorize", output_name)


def run_locked_batch(
    job: Job,
    entries: Collection[Entry],
    write_outputs: Writer,
    label: str,
    output_name: str | None = None,
) -> Collection[Outcome]:
    """Like `run_batch`, for a caller that holds the lock. `label` starts the progress lines."""
    outputs, results, receipts = plan_outputs(job, entries, output_name)
    if outputs:
        _collect_results(job, outputs, write_outputs, results, label)
    compact_receipts(job.destination, results.receipts, receipts)
    if job.photos_per_shard and results.has_every_receipt:
        _remove_obsolete_shards(job, receipts, results.receipts)
    return results.outcomes


def _collect_results(
    job: Job, outputs: Spool[Output], write_outputs: Writer, results: Results, label: str
) -> None:
    write, total = _write_with_retry, len(outputs)
    if job.photos_per_shard:
        write, total = _write_shards, sum(len(output.entries) for output in outputs)
    with track_progress(label, total) as advance:
        reported_count = 0  # so the first call also reports the failures of the planning
        for result in write(job, outputs, write_outputs):
            results.add_result(result)
            advance(len(result.outcomes), failed=results.failure_count - reported_count)
            reported_count = results.failure_count


def _write_with_retry(job: Job, outputs: Spool[Output], write_outputs: Writer) -> Iterator[Result]:
    """Retries the outputs whose file another run, or a retried task, wrote after the planning."""
    changed = set[str]()
    for result in write_outputs(outputs) if outputs else ():
        if result.outcomes[0].cause == CONCURRENT_CHANGE_CAUSE:
            changed.add(result.outcomes[0].name)
        else:
            yield result
    if changed:
        retried = Spool(OUTPUT_CODEC)
        matches, _ = match_outputs(job, (o for o in outputs if o.entries[0].name in changed))
        for index, output in matches:
            retried.insert(index, output)
        yield from write_outputs(retried)


def _write_shards(job: Job, outputs: Spool[Output], write_outputs: Writer) -> Iterator[Result]:
    """Adds no shard beside those of another source, which would mix two datasets."""
    contested, others, refusal = Spool(OUTPUT_CODEC), Spool(OUTPUT_CODEC), None
    for output in outputs:
        is_own = job.selection.id in {receipt.selection_id for receipt in output.receipts}
        (contested if output.existing_stamp and not is_own else others).extend([output])
    for result in _write_with_retry(job, contested, write_outputs):
        if not (refusal or result.receipt):
            refusal = result
        yield result
    if refusal:
        yield from (output.build_failure(refusal.outcomes[0].cause) for output in others)
    else:
        yield from _write_with_retry(job, others, write_outputs)


def _remove_obsolete_shards(job: Job, known: Spool[Receipt], latest: Spool[Receipt]) -> None:
    """After the source shrinks, the trailing shards of an earlier run would duplicate photos."""
    for known_rows, latest_rows in known.join(latest):
        used = {receipt.output for receipt in latest_rows}
        for name, receipts in index_receipts(known_rows).items():
            if name in used or not re.fullmatch(r"colorized-\d+\.tar", name):
                continue
            hashes = {
                receipt.output_hash
                for receipt in receipts
                if job.options.overwrite or receipt.selection_id == job.selection.id
            }
            shard = job.destination / name
            if hashes and shard.get_info() and hash_output(shard) in hashes:
                shard.delete()
