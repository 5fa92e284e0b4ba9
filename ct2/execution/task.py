"""One stage's work on one set of inputs: its fingerprint, its MLflow run and its record."""

import contextlib
import gc
import shlex
from collections.abc import Iterator
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from ct2.config.load import format_value
from ct2.config.recipe import drop_defaults
from ct2.console import print_message
from ct2.execution.context import StageContext
from ct2.execution.fingerprints import compute_fingerprint
from ct2.execution.records import Record, read_document, write_document

if TYPE_CHECKING:
    from ct2.tracking.runs import StageRun


class StageTask:
    def __init__(self, context: StageContext, upstream: list[Record], *inputs: Any) -> None:
        """`inputs` are JSON values that identify what the stage reads besides `upstream`."""
        self.context, self.name = context, context.stage.name
        self.settings = context.recipe.flatten_sections(context.stage.sections)
        self.upstream = {record.stage: record.result for record in upstream}
        self._workdir_info = context.open_workdir()
        self.fingerprint = self.compute_fingerprint(self.settings, inputs)
        self.directory = context.workdir / self.name / self.fingerprint
        self.record = read_document(self.directory / "record.json", Record)  # set if finished

    def compute_fingerprint(self, settings: dict[str, Any], inputs: Any) -> str:
        versions = self._workdir_info.format_version, self.context.stage.algorithm_version
        return compute_fingerprint(*versions, settings, self.upstream, inputs)

    def reuse_record(self, record: Record) -> Record:
        print_message(f"{self.name}: already done")
        return self._set_latest_record(record)

    @contextlib.contextmanager
    def start_run(self, params: dict[str, Any] | None = None) -> Iterator[StageRun]:
        """Runs the checks, and opens the MLflow run. `params` are by default the settings."""
        self.context.stop_dry_run(self)
        from ct2.tracking.client import retry_request, translate_errors
        from ct2.tracking.runs import open_run

        context, connections = self.context, self.context.connections
        tags = context.recipe.flatten_sections(context.stage.sections, operational=True)
        tags["workdir"] = str(context.workdir)
        changed = drop_defaults(self.settings | tags)
        flags = shlex.join(f"--{key}={format_value(value)}" for key, value in changed.items())
        print_message(f"{self.name}: configuration: {flags}")
        for check in context.checks:
            resolve_name(check)(context)
        is_server = connections.tracking_uri.startswith(("http", "databricks"))
        send_request = partial(
            open_run,
            connections.mlflow,
            context.recipe.tracking.experiment,
            None if is_server else str(context.workdir / "mlartifacts"),
            self._workdir_info.id,
            context.resolved.name,
            self.name,
            self.fingerprint,
            context.stage.in_retraining,
        )
        run = retry_request(send_request, is_first_request=True)
        print_message(f"{self.name}: MLflow run: {run.describe_location()}")
        run.log_settings(params or self.settings, tags)
        gc.freeze()  # each scan of the modules and the file listing takes half a second
        try:
            with translate_errors():
                yield run
        except BaseException as error:
            with contextlib.suppress(Exception):  # MLflow may be the cause
                run.set_status("FAILED" if isinstance(error, Exception) else "KILLED")
            raise
        finally:
            gc.unfreeze()
        retry_request(lambda: run.set_status("FINISHED"))

    def save_artifact(self, run: StageRun, name: str, data: bytes) -> None:
        (self.directory / name).write(data)
        run.log_file(name, data)

    def write_record(self, run: StageRun, result: str, **outputs: Any) -> Record:
        record = Record(
            stage=self.name,
            algorithm_version=self.context.stage.algorithm_version,
            fingerprint=self.fingerprint,
            result=result,
            settings=self.settings,
            upstream=self.upstream,
            outputs=outputs,
            run_id=run.id,
        )
        write_document(self.directory / "record.json", record)
        return self._set_latest_record(record)

    def _set_latest_record(self, record: Record) -> Record:
        flags = sorted(self.settings.keys() & self.context.resolved.flags.keys())
        record = record.model_copy(update={"flags": flags})
        self.context.write_latest_record(record)
        return record
