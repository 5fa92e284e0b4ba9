"""Encodes a batch's outputs and results, for spools and for Ray."""

from typing import Any

from ct2.batch.job import Outcome, Output, Result
from ct2.batch.receipts import RECEIPT_CODEC
from ct2.data.entry_codec import ENTRY_CODEC
from ct2.data.spool import Codec


def _encode_output(output: Output) -> tuple[Any, ...]:
    name, entries, receipts, stamp = output
    return name, [*map(ENTRY_CODEC.encode, entries)], [*map(RECEIPT_CODEC.encode, receipts)], stamp


def _decode_output(values: tuple[Any, ...]) -> Output:
    name, entries, receipts, stamp = values
    entries, receipts = [*map(ENTRY_CODEC.decode, entries)], [*map(RECEIPT_CODEC.decode, receipts)]
    return Output(name, entries, receipts, stamp)


def _encode_result(result: Result) -> tuple[Any, ...]:
    receipt = result.receipt and RECEIPT_CODEC.encode(result.receipt)
    return [*map(OUTCOME_CODEC.encode, result.outcomes)], receipt


def _decode_result(values: tuple[Any, ...]) -> Result:
    outcomes, receipt = values
    return Result([*map(OUTCOME_CODEC.decode, outcomes)], receipt and RECEIPT_CODEC.decode(receipt))


OUTCOME_CODEC = Codec[Outcome](lambda o: (o.name, str(o.status), o.output, o.cause), Outcome._make)
OUTPUT_CODEC = Codec(_encode_output, _decode_output)
RESULT_CODEC = Codec(_encode_result, _decode_result)
