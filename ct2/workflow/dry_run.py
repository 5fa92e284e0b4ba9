"""Calls each stage's own function up to its first write, to find out whether it has work to do."""

import contextlib
import io
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pkgutil import resolve_name
from typing import TYPE_CHECKING, ClassVar

from ct2.config.load import ResolvedRecipe
from ct2.errors import CT2Error, require_extra
from ct2.execution.connections import Connections
from ct2.execution.context import StageContext
from ct2.execution.records import Record, WorkdirInfo, read_workdir_info
from ct2.execution.task import StageTask
from ct2.models.directory import ModelDirectory
from ct2.stages import STAGES
from ct2.storage import Location

if TYPE_CHECKING:
    from mlflow import MlflowClient


@dataclass
class PendingWork(Exception):
    """The stage would run. The fields are the arguments of `stop_dry_run`."""

    task: StageTask | None
    reason: str
    checkpoint_directory: Location | None


@dataclass
class PendingInput(Exception):
    """The stage's fingerprint depends on the result of `stage`, which would run first."""

    stage: str


type Outcome = Record | PendingWork | PendingInput | CT2Error | OSError


class ReadOnlyConnections(Connections):
    @cached_property
    def mlflow(self) -> MlflowClient:
        if not self.has_registry():  # a client would create the store
            raise CT2Error(f"{self.workdir} has no registry; set tracking.uri")
        return super().mlflow


@dataclass(frozen=True)
class _DryRunContext(StageContext):
    is_dry_run: ClassVar[bool] = True
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # of the earlier stages

    def open_workdir(self) -> WorkdirInfo:
        return read_workdir_info(self.workdir) or WorkdirInfo()

    def read_latest_record(self, stage: str) -> Record | None:
        self._check_finished(stage)
        outcome = self.outcomes.get(stage)
        return outcome if isinstance(outcome, Record) else super().read_latest_record(stage)

    def write_latest_record(self, record: Record) -> None:
        """`probe_stages` keeps the record in `outcomes` instead."""

    def resolve_model(self, reference: str | None, needs_captions: bool = False) -> ModelDirectory:
        if reference and reference.startswith("models:/"):  # promote may move the alias
            self._check_finished("promote")
        return super().resolve_model(reference, needs_captions)

    def stop_dry_run(
        self, task: StageTask | None, reason: str = "", checkpoint_directory: Location | None = None
    ) -> None:
        raise PendingWork(task, reason, checkpoint_directory)

    def _check_finished(self, stage: str) -> None:
        match self.outcomes.get(stage):
            case PendingWork():
                raise PendingInput(stage)
            case PendingInput(first_stage):
                raise PendingInput(first_stage)


def probe_stages(
    resolved: ResolvedRecipe,
    connections: ReadOnlyConnections,
    names: Iterable[str],
    is_retraining: bool = False,
) -> dict[str, Outcome]:
    """Returns, for each stage, the record that it would reuse, or else why it would not."""
    outcomes: dict[str, Outcome] = {}
    for name in names:
        stage = STAGES[name]
        context = _DryRunContext(resolved, connections, stage, is_retraining, outcomes=outcomes)
        with require_extra("pipeline"):
            run_stage = resolve_name(stage.run)
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                outcomes[name] = run_stage(context)
        except (PendingWork, PendingInput, CT2Error, OSError) as outcome:
            outcomes[name] = outcome
    return outcomes
