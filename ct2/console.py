"""Messages, tables and progress bars. Text is printed without markup and without credentials."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta

import rich.progress
from rich.console import Console
from rich.table import Table

from ct2.errors import redact_credentials

_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
_LOG_INTERVAL = 20  # seconds between progress lines


def sanitize_text(text: str) -> str:
    """Redacts credentials and replaces control characters and non-UTF-8 bytes with `?`."""
    return re.sub(r"[\0-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", redact_credentials(text))


def print_message(text: str) -> None:
    _console.print(sanitize_text(text))


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    table = Table(*header, box=None)
    for row in rows:
        table.add_row(*(sanitize_text(str(cell)) for cell in row))
    Console(markup=False, highlight=False, emoji=False, width=max(_console.width, 200)).print(table)


@contextmanager
def reserve_stdout() -> Iterator[Callable[[object], None]]:
    """Sends every message to stderr, and yields `print_json(value)`, which writes to stdout."""
    stdout = sys.stdout
    with redirect_stdout(sys.stderr):
        yield lambda value: print(json.dumps(value, indent=2, allow_nan=False), file=stdout)


@contextmanager
def track_progress(label: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `advance(count, note="", failed=None)`; `failed` adds to the count of failures.

    Without a terminal, it prints a line every 20 s and at the end, instead of a bar.
    """
    columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(elapsed_when_finished=True),
        rich.progress.TextColumn("{task.fields[note]}", markup=False),
    )
    completed, failure_count, details = done, 0, ""
    start_time = last_print_time = time.monotonic()
    first_result = start_time, done

    def print_line() -> None:
        nonlocal last_print_time
        last_print_time = time.monotonic()
        parts = [f"{label} {completed:,}/{total:,}"]
        # The time left is estimated without the wait for the first result, which includes startup.
        base_time, base_count = first_result if completed < total else (start_time, done)
        if completed > base_count and last_print_time > base_time:
            rate = (completed - base_count) / (last_print_time - base_time)
            parts.append(f"{rate:,.0f}/s" if rate >= 100 else f"{rate:.3g}/s")
            if completed < total:
                parts.append(f"{timedelta(seconds=round((total - completed) / rate))} left")
        print_message(", ".join(filter(None, [*parts, details])))

    def advance(count: int, note: str = "", failed: int | None = None) -> None:
        nonlocal completed, failure_count, details, first_result
        if completed == done:
            first_result = time.monotonic(), completed + count
        completed, failure_count = completed + count, failure_count + (failed or 0)
        failures = f"{failure_count:,} failed" if failure_count or failed is not None else ""
        details = ", ".join(filter(None, [failures, note]))
        if has_bar:
            progress.update(task_id, completed=completed, note=details)
        elif time.monotonic() - last_print_time > _LOG_INTERVAL and completed < total:
            print_line()

    if has_bar := _console.is_terminal:
        with rich.progress.Progress(*columns, console=_console, refresh_per_second=2) as progress:
            task_id = progress.add_task(label, total=total, completed=done, note="")
            yield advance
    else:
        yield advance
        print_line()
