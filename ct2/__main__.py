"""The entry point of the `ct2` process."""

import atexit
import contextlib
import os
import sys
import warnings
from typing import NoReturn

from ct2.cli import main


def run_process() -> NoReturn:
    """Runs the command and the exit handlers, then skips the interpreter's finalization.

    Finalizing torch takes over a second. After `gc.freeze()`, it also makes triton print a leak report.
    """
    status = 1

    @atexit.register  # registered first, so it runs last
    def exit_process() -> None:
        with contextlib.suppress(OSError):  # a closed pipe
            sys.stdout.flush()
        os._exit(status)

    if not os.environ.get("CT2_TRACEBACK"):
        _silence_libraries()
    status = main()
    sys.exit(status)


def _silence_libraries() -> None:
    """Drops Python warnings, and what C libraries such as libtiff write to file descriptor 2."""
    warnings.simplefilter("ignore")
    if sys.stderr:  # None if the descriptor is closed
        sys.stderr = open(os.dup(2), "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


if __name__ == "__main__":
    run_process()
