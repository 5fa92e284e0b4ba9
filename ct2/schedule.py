"""Dagster definitions: an asset for each stage, and re-training on a cron schedule.

CT2_ARGS holds the recipe and its flags, CT2_CRON the schedule, and RAY_ADDRESS the cluster.
"""

import os
import shlex

from ct2.cli import parse_arguments
from ct2.config.load import load_recipe
from ct2.errors import CT2Error, UsageError, require_extra
from ct2.stages import RETRAINING_STAGES, STAGES
from ct2.workflow import get_job_server_address, run_workflow

with require_extra("schedule"):
    import dagster as dg

_ACTIVE_STATUSES = ("QUEUED", "NOT_STARTED", "STARTING", "STARTED", "CANCELING")
_arguments = parse_arguments(["run", *shlex.split(os.environ.get("CT2_ARGS", ""))])
_recipe = load_recipe(_arguments.recipe, _arguments.flags)
if not get_job_server_address(_recipe):
    raise UsageError("set RAY_ADDRESS to the cluster's dashboard, such as http://127.0.0.1:8265")


def _build_asset(stage: str, dependencies: list[str]) -> dg.AssetsDefinition:
    @dg.asset(
        name=stage,
        deps=dependencies,
        description=STAGES[stage].description,
        group_name="ct2",
        # A retry attaches to a job that is still running, or resumes one that failed.
        retry_policy=dg.RetryPolicy(max_retries=3, delay=30, backoff=dg.Backoff.EXPONENTIAL),
    )
    def submit_job() -> None:
        only_stage = stage if stage in RETRAINING_STAGES else None
        try:
            run_workflow("retrain" if only_stage else stage, _recipe, only_stage)
        except CT2Error as error:
            raise dg.Failure(str(error), allow_retries=not isinstance(error, UsageError)) from None

    return submit_job


retrain = dg.define_asset_job("retrain", RETRAINING_STAGES, executor_def=dg.in_process_executor)


@dg.schedule(
    job=retrain,
    cron_schedule=os.environ.get("CT2_CRON", "0 2 * * 0"),
    execution_timezone="UTC",
    default_status=dg.DefaultScheduleStatus.RUNNING,
)
def retrain_schedule(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
    statuses = [dg.DagsterRunStatus[name] for name in _ACTIVE_STATUSES]
    if context.instance.get_runs_count(dg.RunsFilter(job_name="retrain", statuses=statuses)):
        return dg.SkipReason("the last re-training is still running")
    return dg.RunRequest()


defs = dg.Definitions(
    assets=[_build_asset(stage, list(STAGES)[:index][-1:]) for index, stage in enumerate(STAGES)],
    jobs=[retrain],
    schedules=[retrain_schedule],
)
