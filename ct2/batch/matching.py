"""Names a batch's outputs, and joins them with the destination's files and receipts."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ct2.batch.codecs import OUTPUT_CODEC
from ct2.batch.job import Job, Output
from ct2.batch.naming import assign_names, propose_names
from ct2.batch.receipts import Receipt, index_receipts, iter_receipts, spool_receipts
from ct2.data.names import get_collision_key
from ct2.data.spool import Codec, Spool

_MAX_LOOKUPS = 100  # a few photos may go to a huge directory, which is slow to list
type IndexedOutput = tuple[int, Output]
_INDEXED_CODEC = Codec[IndexedOutput](
    lambda item: (item[0], OUTPUT_CODEC.encode(item[1])),
    lambda values: (values[0], OUTPUT_CODEC.decode(values[1])),
)


class DestinationState(NamedTuple):
    stamps: Spool[tuple[str, str]]  # the name and the stamp of each existing file
    receipts: Spool[Receipt]


def match_outputs(
    job: Job, outputs: Iterable[Output]
) -> tuple[Iterator[IndexedOutput], DestinationState]:
    """Sets each output's receipts and existing stamp, and its name if that is empty.

    The outputs come back in another order, each with its index in `outputs`.
    """
    drafts = Spool(_INDEXED_CODEC, enumerate(outputs), _get_output_key)
    if len(drafts) > _MAX_LOOKUPS:
        state = _read_destination(job, None)
        return _join_outputs(job, drafts, state), state

    def list_names(state: DestinationState) -> list[str]:
        return [output.name for _, output in _join_outputs(job, drafts, state)]

    proposed = list_names(DestinationState(_spool_stamps(()), spool_receipts(())))
    state = _read_destination(job, proposed)
    if (names := list_names(state)) != proposed:
        state = _read_destination(job, names)
    return _join_outputs(job, drafts, state), state


def _get_output_key(item: IndexedOutput) -> str:
    return get_collision_key(item[1].name or item[1].entries[0].name)


def _join_outputs(
    job: Job, drafts: Spool[IndexedOutput], state: DestinationState
) -> Iterator[IndexedOutput]:
    for batch, stamp_rows, receipt_rows in drafts.join(*state):
        stamps, receipts = dict(stamp_rows), index_receipts(receipt_rows)
        if not all(names := [output.name for _, output in batch]):
            photos = [output.entries[0] for _, output in batch]
            names = assign_names(photos, propose_names(photos, job.options.suffix), receipts)
        for (index, output), name in zip(batch, names, strict=True):
            yield index, Output(name, output.entries, receipts.get(name, []), stamps.get(name, ""))


def _read_destination(job: Job, names: list[str] | None) -> DestinationState:
    """Looks up `names`, or else lists every file.

    The stamps are read first: a receipt is stored before its file, so no stamp lacks one.
    """
    root = job.destination
    if names is None:
        stamps = _spool_stamps((info.path, info.stamp) for info in root.list_files())
        receipts = iter_receipts(root, lambda: (name for name, _ in stamps), is_full_listing=True)
    else:
        stamps = _spool_stamps((n, info.stamp) for n in names if (info := (root / n).get_info()))
        receipts = iter_receipts(root, lambda: names, is_full_listing=False)
    return DestinationState(stamps, spool_receipts(receipts))


def _spool_stamps(stamps: Iterable[tuple[str, str]]) -> Spool[tuple[str, str]]:
    return Spool(Codec(tuple, tuple), stamps, lambda row: get_collision_key(row[0]))
