"""Runs stages in order, in this process or as jobs on a cluster."""

import contextlib
import os
import shlex
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

from ct2.cluster.launch import configure_ray
from ct2.config.load import ResolvedRecipe
from ct2.console import print_message
from ct2.errors import UsageError, require_extra
from ct2.execution.connections import Connections
from ct2.execution.context import StageContext
from ct2.stages import RETRAINING_STAGES, STAGES
from ct2.storage import LocalPath
from ct2.workflow.activity import record_activity


def run_workflow(command: str, resolved: ResolvedRecipe, only_stage: str | None = None) -> None:
    """`command` is a stage, `run` or `retrain`. `only_stage` selects one stage of `retrain`."""
    names = {"run": list(STAGES), "retrain": RETRAINING_STAGES}.get(command, [command])
    names = [only_stage] if only_stage else names
    is_retraining = command == "retrain"
    if address := get_job_server_address(resolved):
        from ct2.cluster.jobs import submit_jobs

        entrypoint = f"{command} --stage {only_stage}" if only_stage else command
        return submit_jobs(address, resolved, names if command == "run" else [entrypoint])
    with open_connections(command, resolved) as connections:
        for index, name in enumerate(names):
            checks = tuple(dict.fromkeys(c for each in names[index:] for c in STAGES[each].checks))
            context = StageContext(resolved, connections, STAGES[name], is_retraining, checks)
            if is_retraining and name != "shard" and (only_stage or index == 1):
                from ct2.workflow.retraining import has_enough_new_photos

                if not has_enough_new_photos(context):
                    return
            with record_activity(context):
                resolve_name(context.stage.run)(context)
        if command == "run":
            _print_result_paths(context)


def get_job_server_address(resolved: ResolvedRecipe) -> str | None:
    address = _get_cluster_address(resolved)
    return address if address and address.startswith(("http://", "https://")) else None


@contextlib.contextmanager
def open_connections(command: str, resolved: ResolvedRecipe) -> Iterator[Connections]:
    """Also locks the workdir."""
    if address := get_job_server_address(resolved):
        raise UsageError(
            f"`ct2 {command}` does not submit itself to {address}; put `ray job submit --` before "
            "it, or run it here with --cluster.address local"
        )
    if _is_ray_job() and "runtime_resources" in Path.cwd().parts:
        for key in {"workdir", "infer.dest"} & resolved.relative_keys:
            raise UsageError(
                f"{key} would be inside the job's working directory, which Ray deletes; set it to "
                "s3://, or to an absolute path that every node mounts"
            )
    address = _get_cluster_address(resolved)
    if "ray" not in sys.modules:
        configure_ray(embedded=address is None)
    with require_extra("pipeline"):
        for package in ("ray", "mlflow", "pandas"):
            if not find_spec(package):
                raise ModuleNotFoundError(name=package)
        from ct2.cluster.lock import describe_holder, hold_cluster_lock, hold_machine_lock

    with Connections(resolved.recipe, address) as connections:
        workdir, holder = connections.workdir, describe_holder(f"{command} {resolved.name}")
        connections.enter_context(hold_machine_lock(workdir, holder))
        if address:
            from ct2.cluster.resources import check_shared_path

            connections.start_ray()
            check_shared_path("workdir", workdir, writable=True)
            if not isinstance(workdir, LocalPath):
                connections.enter_context(hold_cluster_lock(workdir, holder))
        yield connections


def _get_cluster_address(resolved: ResolvedRecipe) -> str | None:
    # Inside a job, Ray sets RAY_ADDRESS, and the recipe's address would submit the job again.
    address = None if _is_ray_job() else resolved.recipe.cluster.address
    address = address or os.environ.get("RAY_ADDRESS")
    return None if address == "local" else address


def _print_result_paths(context: StageContext) -> None:
    from ct2.stages.infer import SHEET_FILE

    infer, evaluate = (context.require_record(name) for name in ("infer", "evaluate"))
    print_message("")
    if (sheet := infer.get_directory(context.workdir) / SHEET_FILE).get_info():
        print_message(f"Before and after: {sheet}")  # absent if no photo could be shown
    print_message(f"Scores: {evaluate.get_directory(context.workdir) / 'report.html'}")
    uri, path = context.connections.tracking_uri, str(Path(sys.executable).with_name("mlflow"))
    command = shlex.join(["MLFLOW_DISABLE_TELEMETRY=true", path, "ui", "--backend-store-uri", uri])
    print_message(f"MLflow UI: {uri if uri.startswith('http') else command}")


def _is_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
