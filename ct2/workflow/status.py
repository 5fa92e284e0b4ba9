"""Describes what `ct2 run` would do at each stage, without writing or locking anything."""

from dataclasses import dataclass
from typing import Any, Literal

from ct2.config.load import ResolvedRecipe, format_value
from ct2.config.recipe import KEYS
from ct2.errors import CT2Error
from ct2.execution.context import StageContext
from ct2.execution.records import Record
from ct2.execution.task import StageTask
from ct2.stages import STAGES
from ct2.training.checkpoint_files import list_checkpoint_steps
from ct2.workflow.activity import Activity, hash_settings, read_activity
from ct2.workflow.dry_run import (
    Outcome,
    PendingInput,
    PendingWork,
    ReadOnlyConnections,
    probe_stages,
)

ALIASES = ("champion", "challenger")
# What a stage's fingerprint covers, besides its settings and the earlier stages.
_INPUT_CHANGES = {
    "shard": "the photos, their captions, or the photos that were trained on have changed",
    "train": "the last training started from another model, as `ct2 retrain` does",
    "evaluate": "the champion or evaluate.fid_weights has changed",
    "infer": "the model, the photos or their captions have changed",
}


@dataclass(frozen=True)
class StageStatus:
    stage: str
    state: Literal["done", "new", "stale", "interrupted", "running", "error"]
    reason: str = ""
    step: int | None = None  # of training's latest checkpoint
    total_steps: int | None = None


@dataclass(frozen=True)
class WorkflowStatus:
    workdir: str
    stages: list[StageStatus]
    champion: dict[str, Any] | None = None
    challenger: dict[str, Any] | None = None
    registry_error: str | None = None


def get_status(resolved: ResolvedRecipe) -> WorkflowStatus:
    connections = ReadOnlyConnections(resolved.recipe)
    activity = read_activity(connections.workdir)
    stages = [
        _describe_stage(StageContext(resolved, connections, STAGES[name]), outcome, activity)
        for name, outcome in probe_stages(resolved, connections, STAGES).items()
    ]
    if activity and activity.is_retraining:  # its fingerprints differ from those of `ct2 run`
        index = list(STAGES).index(activity.stage)
        outcomes = probe_stages(resolved, connections, list(STAGES)[: index + 1], True)
        context = StageContext(resolved, connections, STAGES[activity.stage], True)
        status = _describe_stage(context, outcomes[activity.stage], activity)
        stages[index] = status if status.state in ("interrupted", "running") else stages[index]
    try:
        aliases = _find_aliases(connections, resolved.recipe.promote.name)
    except CT2Error as error:
        return WorkflowStatus(str(connections.workdir), stages, registry_error=str(error))
    return WorkflowStatus(str(connections.workdir), stages, *aliases)


def _describe_stage(
    context: StageContext, outcome: Outcome, activity: Activity | None
) -> StageStatus:
    name, command = context.stage.name, "retrain" if context.is_retraining else "run"
    if activity and (activity.stage, activity.is_retraining) != (name, context.is_retraining):
        activity = None
    step, total_steps = _get_training_progress(context, outcome)
    if activity and activity.is_running():
        return StageStatus(name, "running", activity.describe_process(), step, total_steps)
    if isinstance(outcome, Record):
        return StageStatus(name, "done")
    if isinstance(outcome, PendingInput):
        is_new = not (context.workdir / name / "latest.json").get_info()
        reason = f"{outcome.stage} runs first, and may change its input"
        return StageStatus(name, "new") if is_new else StageStatus(name, "stale", reason)
    if not isinstance(outcome, PendingWork):
        return StageStatus(name, "error", str(outcome))
    if step is not None or (activity and activity.settings_hash == hash_settings(context)):
        return StageStatus(name, "interrupted", f"`ct2 {command}` resumes it", step, total_steps)
    if outcome.task and (latest := context.read_latest_record(name)):
        return StageStatus(name, "stale", outcome.reason or _explain_change(outcome.task, latest))
    return StageStatus(name, "new")


def _get_training_progress(
    context: StageContext, outcome: Outcome
) -> tuple[int, int] | tuple[None, None]:
    if isinstance(outcome, PendingWork) and outcome.task and outcome.checkpoint_directory:
        photo_count = outcome.task.context.require_record("shard").outputs["train"]["photos"]
        total_steps = context.recipe.train.get_total_steps(photo_count)
        step = max(list_checkpoint_steps(outcome.checkpoint_directory), default=0)
        if 0 < step < total_steps:
            return step, total_steps
    return None, None


def _explain_change(task: StageTask, latest: Record) -> str:
    if task.record:
        return "the registry does not have its model"  # only promote repeats a finished task
    reasons = [
        f"{key} is {format_value(value)}, and was {format_value(recorded)}"
        for key, value in task.settings.items()
        if (recorded := latest.settings.get(key, KEYS[key].default)) != value
    ]
    reasons += [
        f"{stage} has another result"
        for stage, result in task.upstream.items()
        if latest.upstream.get(stage) != result
    ]
    if latest.algorithm_version != task.context.stage.algorithm_version:
        reasons.append("another release of ct2 ran it")
    return "; ".join(reasons) or _INPUT_CHANGES.get(task.name, "its record is missing")


def _find_aliases(connections: ReadOnlyConnections, name: str) -> list[Any]:
    if not connections.has_registry():
        return []

    from ct2.tracking.registry import DIGEST_TAG, find_version_by_alias

    versions = (find_version_by_alias(connections.mlflow, name, alias) for alias in ALIASES)
    return [
        version
        and {
            "version": int(version.version),
            "uri": f"models:/{name}/{version.version}",
            "digest": version.tags.get(DIGEST_TAG),
        }
        for version in versions
    ]
