"""Buffers training's metrics in the workdir until MLflow has them, so an outage loses none."""

import contextlib
import json
import threading
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ct2.console import print_message, track_progress
from ct2.errors import CT2Error
from ct2.storage import Location

if TYPE_CHECKING:
    from ct2.tracking.runs import StageRun
    from ct2.training.loop import StepReport

_NOTE_FORMATS = {
    "loss": "loss {:.3f}",
    "photos_per_second": "{:,.1f} photos/s",
    "gradient_norm": "gradient norm {:.3g}",
    "data_wait_fraction": "data wait {:.0%}",
    "memory_gb": "{:.1f} GB",
}


@dataclass(frozen=True)
class Outbox:
    directory: Location

    def put_report(self, report: StepReport) -> None:
        if report.contact_sheet:
            self.get_sheet_path(report.step).write(report.contact_sheet)
        self.get_metrics_path(report.step).write(json.dumps(report.metrics).encode())

    def put_message(self, text: str) -> None:
        (self.directory / "outbox" / f"{uuid.uuid4().hex}.txt").write(text.encode())

    def list_files(self, suffix: str) -> list[Location]:
        paths = sorted(info.path for info in (self.directory / "outbox").list_files())
        return [self.directory / "outbox" / path for path in paths if path.endswith(suffix)]

    def get_metrics_path(self, step: int) -> Location:
        return self.directory / "outbox" / f"{step:08d}.json"

    def get_sheet_path(self, step: int) -> Location:
        return self.directory / "samples" / f"step-{step:08d}.jpg"


@contextlib.contextmanager
def forward_metrics(outbox: Outbox, run: StageRun, total_steps: int, step: int) -> Iterator[None]:
    """Shows the progress, and moves the outbox's metrics to MLflow, in a background thread."""
    from ct2.tracking.client import retry_request, warn_on_rejection

    stop = threading.Event()
    with track_progress("train", total_steps, step) as advance:
        forwarder = _MetricForwarder(outbox, run, advance, step)

        def poll_outbox() -> None:
            is_stopping = False
            while not is_stopping:
                is_stopping = stop.wait(1)
                with contextlib.suppress(CT2Error, OSError):  # the next poll retries
                    forwarder.flush_outbox()

        thread = threading.Thread(target=poll_outbox, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
    with warn_on_rejection("the metrics"):
        retry_request(forwarder.flush_outbox)


class _MetricForwarder:
    def __init__(self, outbox: Outbox, run: StageRun, advance: Callable, step: int) -> None:
        self.outbox, self.run, self.advance, self.step = outbox, run, advance, step
        self.logged_steps: set[int] | None = None

    def flush_outbox(self) -> None:
        for file in self.outbox.list_files(".txt"):
            print_message(file.read().decode())
            file.delete()
        files = {int(f.name.removesuffix(".json")): f for f in self.outbox.list_files(".json")}
        if not files:
            return
        if (latest_step := max(files)) > self.step:
            latest = json.loads(files[latest_step].read()).items()
            note = ", ".join(_NOTE_FORMATS[k].format(v) for k, v in latest if k in _NOTE_FORMATS)
            self.advance(latest_step - self.step, note)
            self.step = latest_step
        # Steps after the last checkpoint run twice, and a failed request may still have arrived.
        logged, self.logged_steps = self.logged_steps or self._get_logged_steps(), None
        new = {step: json.loads(file.read()) for step, file in files.items() if step not in logged}
        for sheet in (self.outbox.get_sheet_path(step) for step in new if "val_psnr" in new[step]):
            self.run.log_file(f"samples/{sheet.name}", sheet.read(), retry=False)
        self.run.log_history(new.items())
        self.logged_steps = logged | new.keys()
        for file in files.values():
            file.delete()

    def _get_logged_steps(self) -> set[int]:
        # Step 0 has a validation, but no loss.
        return self.run.get_logged_steps("loss") | self.run.get_logged_steps("val_psnr")
