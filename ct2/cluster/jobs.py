"""Submits commands to a cluster as Ray jobs, one after another, and follows their logs."""

import asyncio
import contextlib
import hashlib
import json
import logging
import os
import shlex
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from ct2.cluster.launch import describe_authentication_error
from ct2.cluster.lock import describe_holder, get_workdir_key
from ct2.config.load import ResolvedRecipe, format_value
from ct2.config.recipe import has_role
from ct2.console import print_message
from ct2.errors import CT2Error, UsageError, redact_credentials, require_extra
from ct2.settings import Role
from ct2.storage import parse_location

with require_extra("pipeline"):
    import aiohttp
    import ray.exceptions
    import tenacity
    from ray.job_submission import JobDetails, JobStatus, JobSubmissionClient

_ADDRESS_VARIABLE = "RAY_API_SERVER_ADDRESS"
_MAX_RECONNECTS = 20
_CONNECTION_ERRORS = (OSError, aiohttp.ClientError, RuntimeError)


def submit_jobs(address: str, resolved: ResolvedRecipe, commands: Sequence[str]) -> None:
    """Stops at the first failure. Attaches to a running job that has the same settings."""
    settings = resolved.file_values | resolved.flags
    settings.pop("cluster.address", None)
    for key, value in settings.items():
        if isinstance(value, str) and redact_credentials(value) != value:
            raise UsageError(
                f"{key} contains credentials, and Ray shows a job's settings to every user of the "
                "cluster; put them in the nodes' environment instead"
            )
    settings = {k: v for k, v in settings.items() if not has_role(k, Role.OPERATIONAL)}
    metadata = {
        "ct2.workdir": get_workdir_key(parse_location(resolved.recipe.workdir)),
        "ct2.call": hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16],
    }
    for name in ("ray", "ray.dashboard.modules.dashboard_sdk", "ray.dashboard.modules.job.sdk"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with _translate_errors(address):
        client = _create_client(address)
        remaining = list(commands)
        for job in client.list_jobs():
            running = job.metadata or {}
            if job.status.is_terminal() or running.get("ct2.workdir") != metadata["ct2.workdir"]:
                continue
            command = running["ct2.command"]
            if running["ct2.call"] != metadata["ct2.call"] or command not in remaining:
                raise CT2Error(
                    f"{resolved.recipe.workdir} is in use by the job {job.submission_id}, "
                    f"submitted by {running['ct2.holder']}"
                )
            print_message(f"attaching to the job {job.submission_id}")
            _follow_job(client, str(job.submission_id))
            # The inputs may have changed since, and finished stages return immediately.
            remaining = [] if remaining == [command] else remaining
        for command in remaining:
            _follow_job(client, _submit_job(client, command, resolved, metadata))


def _create_client(address: str) -> JobSubmissionClient:
    """Ray prefers RAY_API_SERVER_ADDRESS, and then RAY_ADDRESS, to the address that it is given."""
    previous = os.environ.get(_ADDRESS_VARIABLE)
    os.environ[_ADDRESS_VARIABLE] = address
    try:
        return JobSubmissionClient(address)
    finally:
        del os.environ[_ADDRESS_VARIABLE]
        os.environ.update({_ADDRESS_VARIABLE: previous} if previous else {})


def _submit_job(
    client: JobSubmissionClient, command: str, resolved: ResolvedRecipe, metadata: dict[str, str]
) -> str:
    values = resolved.flags.items()
    flags = [f"--{key}={format_value(value)}" for key, value in values if key != "cluster.address"]
    subject = command.removesuffix(" --dry-run").split()[-1]
    name = f"ct2-{subject}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
    with tempfile.TemporaryDirectory() as directory:
        # Only the recipe is uploaded; the job runs the cluster's installed ct2.
        recipe = Path(directory) / f"{resolved.name}.yaml"
        recipe.write_text(yaml.safe_dump(resolved.file_values))
        client.submit_job(
            entrypoint=shlex.join(["ct2", *command.split(), f"./{recipe.name}", *flags]),
            submission_id=name,
            runtime_env={"working_dir": directory},
            metadata=metadata | {"ct2.command": command, "ct2.holder": describe_holder(command)},
        )
    print_message(f"submitted the job {name}")
    return name


def _follow_job(client: JobSubmissionClient, job: str) -> None:
    printed_count = 0

    async def print_logs() -> None:
        nonlocal printed_count
        line_count = 0
        async for text in client.tail_job_logs(job):  # restarts from the top after a reconnection
            for line in text.splitlines():
                if (line_count := line_count + 1) > printed_count:
                    printed_count = line_count
                    if "job_manager.py" not in line and not line.startswith("Running entrypoint"):
                        print_message(line)

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(_CONNECTION_ERRORS),
        stop=tenacity.stop_after_attempt(_MAX_RECONNECTS),
        wait=tenacity.wait_incrementing(2, 1),
        reraise=True,
    )
    def stream_job() -> JobDetails:
        asyncio.run(print_logs())
        return client.get_job_info(job)

    try:
        while not (info := stream_job()).status.is_terminal():
            time.sleep(1)
    except KeyboardInterrupt:
        command = f"{_ADDRESS_VARIABLE}={client.get_address()} ray job stop {job}"
        print_message(f"The job continues: repeat the command, or run `{command}`.")
        raise
    if info.status != JobStatus.SUCCEEDED:
        kind = UsageError if info.driver_exit_code == UsageError.exit_status else CT2Error
        reason = "" if info.driver_exit_code else f": {(info.message or '').strip()[:300]}"
        raise kind(f"the job {job} {info.status.value.lower()}{reason}")


@contextlib.contextmanager
def _translate_errors(address: str) -> Iterator[None]:
    try:
        yield
    except ray.exceptions.AuthenticationError, PermissionError:
        raise CT2Error(describe_authentication_error(address)) from None
    except _CONNECTION_ERRORS as error:
        reason = str(error).partition("\n")[0]
        raise CT2Error(f"cannot use the cluster at {address}: {reason}") from None
