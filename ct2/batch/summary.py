"""Counts a batch's outcomes, and prints its summary."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from ct2.batch.job import Outcome, Status
from ct2.console import print_message
from ct2.storage import Location

_MAX_LISTED_FAILURES, _EXAMPLE_COUNT = 20, 3


def report_outcomes(outcomes: Iterable[Outcome], destination: Location) -> dict[str, int]:
    """Prints the summary, and returns the count of each status."""
    counts = dict.fromkeys(map(str, Status), 0)
    cause_counts, examples = Counter[tuple[str, str]](), defaultdict(list)
    for name, status, _, cause in outcomes:
        counts[status] += 1
        if status == Status.FAILED and counts[status] <= _MAX_LISTED_FAILURES:
            print_message(f"failed: {name}: {cause}")
        elif status in (Status.KEPT, Status.SKIPPED):
            cause_counts[status, cause] += 1
            if cause_counts[status, cause] <= _EXAMPLE_COUNT:
                examples[status, cause].append(name)
    if counts[Status.FAILED] > _MAX_LISTED_FAILURES:
        print_message(f"... and {counts[Status.FAILED] - _MAX_LISTED_FAILURES:,} more failures")
    for (status, cause), count in sorted(cause_counts.items()):
        names = ", ".join(examples[status, cause]) + ", ..." * (count > _EXAMPLE_COUNT)
        print_message(f"{status} {count:,}: {cause} ({names})")
    totals = ", ".join(f"{count:,} {status}" for status, count in counts.items())
    print_message(f"{totals}: {destination}")
    return counts
