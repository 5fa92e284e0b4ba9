"""The immutable argument of a stage's functions."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from ct2.config.load import ResolvedRecipe
from ct2.config.recipe import KEYS, Recipe
from ct2.errors import CT2Error, UsageError
from ct2.execution.connections import Connections
from ct2.execution.records import Record, WorkdirInfo, open_workdir, read_document, write_document
from ct2.execution.spec import StageSpec
from ct2.models.directory import ModelDirectory
from ct2.models.references import resolve_model
from ct2.storage import Location

if TYPE_CHECKING:
    from ct2.execution.task import StageTask


@dataclass(frozen=True)
class StageContext:
    resolved: ResolvedRecipe
    connections: Connections
    stage: StageSpec
    is_retraining: bool = False
    checks: tuple[str, ...] = ()  # of this stage and of the command's later stages
    is_dry_run: ClassVar[bool] = False

    @property
    def recipe(self) -> Recipe:
        return self.resolved.recipe

    @property
    def workdir(self) -> Location:
        return self.connections.workdir

    def resolve_model(self, reference: str | None, needs_captions: bool = False) -> ModelDirectory:
        return resolve_model(reference, self.connections.resolve_uri, needs_captions)

    def open_trained_model(self, train: Record) -> ModelDirectory:
        return ModelDirectory.open(train.get_directory(self.workdir) / "model")

    def open_workdir(self) -> WorkdirInfo:
        return open_workdir(self.workdir)

    def read_latest_record(self, stage: str) -> Record | None:
        return read_document(self.workdir / stage / "latest.json", Record)

    def write_latest_record(self, record: Record) -> None:
        if record != self.read_latest_record(record.stage):
            write_document(self.workdir / record.stage / "latest.json", record)

    def stop_dry_run(
        self, task: StageTask | None, reason: str = "", checkpoint_directory: Location | None = None
    ) -> None:
        """Ends the stage's function if this is a dry run. Call it once `task` has work to do.

        Up to this call, a stage must not write, start Ray or import torch. `reason` says why the
        work is needed, if the difference from the latest record does not.
        """

    def require_record(self, stage: str) -> Record:
        """Returns an earlier stage's latest record, if it still matches its inputs and the recipe."""
        if not (record := self.read_latest_record(stage)):
            raise CT2Error(f"{self.workdir} has no finished {stage} stage; run `ct2 {stage}` first")
        for earlier, result in record.upstream.items():
            if self.require_record(earlier).result != result:
                raise CT2Error(f"{earlier} has changed since {stage} ran; run `ct2 {stage}` again")
        sections = dict.fromkeys(key.partition(".")[0] for key in record.settings)
        for key, value in self.recipe.flatten_sections(sections).items():
            recorded: Any = record.settings.get(key, KEYS[key].default)
            # A flag that was given to that stage need not be repeated.
            if recorded != value and (key not in record.flags or key in self.resolved.flags):
                raise UsageError(
                    f"{key} is {value}, but {stage} last ran with {recorded}; run `ct2 {stage}` "
                    "with the new value first"
                )
        return record
