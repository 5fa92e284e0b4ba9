"""Decides from the receipts whether an existing output is current, replaceable or protected."""

import hashlib
import posixpath

from ct2.batch.job import Job, Output, Result, Status
from ct2.batch.legacy_source import is_result_of
from ct2.batch.receipts import NARROW_RUN, PHOTO_CAPTION, Receipt
from ct2.batch.selection import compute_source_id

CORRECTION_CAUSE = "a correction, which only the overwrite option replaces"
_EARLIER_MODEL_CAUSE = "from an earlier release of the model; the upgrade option replaces it"
_ADVICE = "choose another destination, or replace it with the overwrite option"


def create_receipt(job: Job, output: Output, contents: list[bytes]) -> Receipt:
    """Returns the receipt of `output`, without the fields that describe the written file."""
    source_hash = content_hash = _hash_source(job, output, contents, with_captions=False)
    if _has_caption(output):
        source_hash = _hash_source(job, output, contents, with_captions=True)
    receipt = Receipt(output.name, job.compute_key(), "", source_hash, "", "", [], content_hash)
    return adopt_receipt(job, output, receipt)


def adopt_receipt(job: Job, output: Output, receipt: Receipt) -> Receipt:
    """Returns `receipt` with the source's present identity, which differs after a move."""
    receipt = receipt._replace(source_stamp=output.source_stamp)
    if job.options.captions and _has_caption(output):
        receipt = receipt._replace(correction=receipt.correction or PHOTO_CAPTION)
    if not job.photos_per_shard:
        entry = output.entries[0]
        source_id, source_name = compute_source_id(entry), posixpath.basename(entry.name)
        receipt = receipt._replace(source_id=source_id, source_name=source_name)
        if receipt.correction == NARROW_RUN or (
            receipt.selection_id and _is_narrower(job, receipt)
        ):
            return receipt
    return receipt._replace(selection_id=job.selection.id, selection_breadth=job.selection.breadth)


def is_current(job: Job, receipt: Receipt) -> bool:
    """True if `receipt` has the settings of `job`. All releases of a model count as one."""
    return receipt.job_key in job.keys and not (job.recolors and _has_kept_photo(receipt))


def is_reusable(job: Job, receipt: Receipt) -> bool:
    """True if `job` need not write the file of `receipt` again, given the same source."""
    is_upgraded = job.options.upgrade and receipt.job_key in job.earlier_keys
    return is_current(job, receipt) and not is_upgraded


def build_reused_result(job: Job, output: Output, receipt: Receipt) -> Result:
    if receipt.job_key in job.earlier_keys:
        return output.build_result(receipt, Status.KEPT, _EARLIER_MODEL_CAUSE)
    return output.build_result(receipt, Status.UNCHANGED)


def find_protection(
    job: Job, output: Output, receipt: Receipt, earlier: Receipt | None, contents: list[bytes]
) -> Result | None:
    """Returns a result if the outdated file of `earlier` must stay. `receipt` is the new one."""
    target = job.destination / output.name
    if job.options.overwrite:
        return None
    if not earlier:
        return output.build_failure(f"{target} exists and is not as ct2 wrote it; {_ADVICE}")
    if not _is_same_source(job, output, receipt, earlier):
        if earlier.origin or job.photos_per_shard or not is_result_of(target.read(), contents[0]):
            return output.build_failure(f"{target} is the result of another source; {_ADVICE}")
        # Version 1 hashed the source with its caption, and either may have changed.
        may_take_captions = job.options.model or job.options.caption or job.options.captions
        if is_current(job, earlier) and not may_take_captions:
            return None  # it is from the default model, which takes no caption
        correction = earlier.correction or PHOTO_CAPTION
        earlier = earlier._replace(content_hash=receipt.content_hash, correction=correction)
        earlier = adopt_receipt(job, output, earlier)
    if not _is_protected(job, output, earlier):
        return None
    if job.photos_per_shard and receipt.content_hash != earlier.content_hash:
        return output.build_failure(f"{target} holds {CORRECTION_CAUSE}")
    return output.build_result(earlier, Status.KEPT, CORRECTION_CAUSE)


def mark_correction(job: Job, output: Output, receipt: Receipt, earlier: Receipt | None) -> Receipt:
    """Marks `receipt` if its run singles out photos for settings other than their batch's."""
    is_custom = _has_caption(output) or bool(job.custom_options)
    if job.photos_per_shard:
        is_correction = False
    elif earlier and earlier.correction == NARROW_RUN:
        is_narrow = job.selection.breadth <= earlier.selection_breadth
        is_correction = is_narrow and (is_custom or bool(job.options.model))
    elif earlier and _is_narrower(job, earlier):
        is_correction = _has_caption(output) or not is_current(job, earlier)
        if not is_correction and receipt.source_id == earlier.source_id:  # it stays in its batch
            breadth = earlier.selection_breadth
            return receipt._replace(selection_id=earlier.selection_id, selection_breadth=breadth)
    else:
        is_correction = job.selection.is_one_photo and is_custom
    return receipt._replace(correction=NARROW_RUN) if is_correction else receipt


def _hash_source(job: Job, output: Output, contents: list[bytes], with_captions: bool) -> str:
    digest = hashlib.sha256()
    for entry, data in zip(output.entries, contents, strict=True):
        digest.update(entry.name.encode() if job.photos_per_shard else b"")
        digest.update(ascii(entry.caption if with_captions else "").encode())
        digest.update(data)
    return digest.hexdigest()[:32]


def _has_caption(output: Output) -> bool:
    return any(entry.caption for entry in output.entries)


def _is_narrower(job: Job, receipt: Receipt) -> bool:
    selection = job.selection
    return selection.breadth < receipt.selection_breadth and selection.id != receipt.selection_id


def _is_same_source(job: Job, output: Output, receipt: Receipt, earlier: Receipt) -> bool:
    if earlier.content_hash in (receipt.content_hash, receipt.source_hash):
        return True
    if earlier.source_id and earlier.source_id == receipt.source_id:
        return True
    # Shards have no single location, and a container's members move when it is packed again.
    is_packed = bool(job.photos_per_shard or output.entries[0].depth)
    is_same_name = earlier.source_name == receipt.source_name
    return is_packed and is_same_name and earlier.selection_id == job.selection.id


def _is_protected(job: Job, output: Output, earlier: Receipt) -> bool:
    if earlier.correction == PHOTO_CAPTION:
        return not _has_caption(output)
    had_caption = earlier.source_hash != earlier.content_hash
    differs = had_caption or _has_caption(output) or not is_current(job, earlier)
    selection = job.selection
    is_broader = (
        selection.breadth > earlier.selection_breadth and selection.id != earlier.selection_id
    )
    return earlier.correction == NARROW_RUN and is_broader and differs


def _has_kept_photo(receipt: Receipt) -> bool:
    return any(status == Status.KEPT for _, status, _ in receipt.uncolorized)
