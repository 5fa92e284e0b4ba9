"""Collects the results of a batch on disk."""

from operator import attrgetter

from ct2.batch.codecs import OUTCOME_CODEC
from ct2.batch.job import Outcome, Result, Status
from ct2.batch.receipts import spool_receipts
from ct2.data.spool import Spool


class Results:
    def __init__(self) -> None:
        self.outcomes = Spool(OUTCOME_CODEC, get_key=attrgetter("name"))
        self.receipts = spool_receipts(())
        self.failure_count, self.has_every_receipt = 0, True

    def add_outcome(self, outcome: Outcome) -> None:
        self.outcomes.insert(outcome.name, outcome)
        self.failure_count += outcome.status == Status.FAILED

    def add_result(self, result: Result) -> None:
        for outcome in result.outcomes:
            self.add_outcome(outcome)
        if result.receipt:
            self.receipts.extend([result.receipt])
        else:
            self.has_every_receipt = False
