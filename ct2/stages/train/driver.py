"""Runs the training workers on Ray Train, which restarts them after a failure."""

import contextlib
import tempfile
import uuid
from dataclasses import fields
from functools import partial
from typing import Any

import pandas as pd
import pyarrow as pa
import ray.train
from ray.train.torch import TorchConfig, TorchTrainer

from ct2.cluster.placement import (
    Placement,
    request_workers,
    wait_for_capacity,
    wait_for_free_resources,
)
from ct2.cluster.resources import check_nodes, get_capacity, list_nodes
from ct2.cluster.torch_backend import FileRendezvousConfig
from ct2.console import print_message
from ct2.data.manifest import get_members
from ct2.data.sampler import Sampler
from ct2.data.shards import Span
from ct2.errors import CT2Error
from ct2.execution.context import StageContext
from ct2.models.directory import ModelDirectory
from ct2.stages.train import failures
from ct2.stages.train.outbox import Outbox, forward_metrics
from ct2.stages.train.worker import WorkerJob, resolve_cache_directory, run_worker
from ct2.storage import Location, S3Path
from ct2.tracking.runs import StageRun
from ct2.training.checkpoints import load_latest_checkpoint

_VALIDATION_PHOTO_COUNT = 32


def train_on_cluster(
    context: StageContext,
    run: StageRun,
    initial: ModelDirectory,
    directory: Location,
    photos: dict[str, pd.DataFrame],
) -> None:
    """Leaves the final checkpoint in `directory`. `photos` holds each split's manifest rows."""
    settings, architecture = context.recipe.train, initial.spec.architecture
    rows = photos["train"].sort_values("content")[["content", "captions", *Span._fields]]
    values = settings.model_dump(include={field.name for field in fields(Sampler)})
    values["size"] = settings.size or architecture.size
    table = pa.Table.from_pandas(rows, preserve_index=False).combine_chunks()
    sampler = Sampler(context.workdir, table, **values, captioned=bool(architecture.text_encoder))
    validation = get_members(photos["val"].sort_values("content")[:_VALIDATION_PHOTO_COUNT])
    total_steps = settings.get_total_steps(len(rows))
    step = int((load_latest_checkpoint(directory) or {}).get("step", 0))
    if step >= total_steps:
        with forward_metrics(Outbox(directory), run, total_steps, step):
            return
    if embedded := not context.connections.ray_address:  # its workers have a temporary HOME
        settings = settings.model_copy(update={"cache": str(resolve_cache_directory(settings))})
    placement = request_workers("train", settings.workers, settings.gpu)
    count = min(placement.worker_count, settings.batch_size)
    run.log_settings({}, {"train.workers": count, "train.gpu": placement.gpu})
    print_message(f"train: {count} {placement.resource} worker{'s' * (count > 1)}")
    if step:
        print_message(f"train: resuming from step {step:,}")
    create_job = partial(WorkerJob, settings, total_steps, initial, sampler, validation, directory)
    with forward_metrics(Outbox(directory), run, total_steps, step):
        for remaining_retries in range(settings.retries, -1, -1):
            job = create_job(directory / "ray" / uuid.uuid4().hex[:12])
            try:
                return _run_trainer(job, _fit_to_cluster(placement, count), embedded)
            except (ray.train.ControllerError, OSError) as error:
                check_nodes()  # a node that has joined since may lack the workdir
                cause = failures.summarize_error(error)
                if failures.is_start_timeout(error):
                    cause = "the cluster no longer has the resources for them"
                if not remaining_retries or not failures.is_transient_in_driver(error):
                    raise CT2Error(f"cannot start the training workers: {cause}") from None
                print_message(f"train: restarting the workers ({cause})")
            finally:
                with contextlib.suppress(OSError):  # it must not hide the training's result
                    job.storage.delete()


def _fit_to_cluster(placement: Placement, count: int) -> Placement:
    """After a node is lost, fewer workers continue; the result does not depend on the count."""
    wait_for_capacity(placement.resource, 1, "train")
    if 0 < (capacity := get_capacity(placement.resource)) < count:
        print_message(f"train: continuing with {capacity} of {count} workers")
        count = capacity
    return placement._replace(worker_count=count)


def _plan_worker_resources(placement: Placement) -> dict[str, float]:
    if placement.gpu:
        return {"GPU": 1}
    # The most CPUs that every worker can have, when none spans two nodes.
    cpus, count = [int(n["Resources"].get("CPU", 0)) for n in list_nodes()], placement.worker_count
    shares = [t for t in range(1, max(cpus) + 1) if sum(c // t for c in cpus) >= count]
    # Half of them stay unreserved, so that other jobs' tasks can still be scheduled.
    return {"CPU": max(shares, default=1) / 2}


def _run_trainer(job: WorkerJob, placement: Placement, embedded: bool) -> None:
    backend, storage = "nccl" if placement.gpu else "gloo", job.storage
    resources = _plan_worker_resources(placement)
    wait_for_free_resources([resources] * placement.worker_count)
    scaling = ray.train.ScalingConfig(
        num_workers=placement.worker_count,
        use_gpu=placement.gpu,
        resources_per_worker=resources,
        placement_strategy="PACK" if placement.gpu else "SPREAD",
    )
    # A scheduling failure is not retried here, so that the caller can request fewer workers.
    limits: Any = {"max_failures": job.settings.retries, "controller_failure_limit": 0}
    run_config = ray.train.RunConfig(
        name=storage.name,
        storage_path=storage.parent.path,
        storage_filesystem=storage.filesystem if isinstance(storage, S3Path) else None,
        failure_config=ray.train.FailureConfig(**limits),
        callbacks=[_FailureNotifier(job.checkpoint_directory, job.error_file)],  # type: ignore[list-item]
    )
    with tempfile.TemporaryDirectory(prefix="ct2-") as path:
        config = FileRendezvousConfig(backend, directory=path) if embedded else TorchConfig(backend)
        arguments = {"job": ray.put(job), "placement": placement}
        trainer = TorchTrainer(
            run_worker, train_loop_config=arguments, torch_config=config,
            scaling_config=scaling, run_config=run_config,
        )  # fmt: skip
        message = None
        try:
            trainer.fit()
        except SystemExit:  # Ray Train handles Ctrl-C by exiting with status 0
            raise KeyboardInterrupt from None
        except ray.train.WorkerGroupError as error:
            message = f"training failed; the same command resumes it: {_get_last_line(error)}"
    if message := job.error_file.read().decode() if job.error_file.get_info() else message:
        raise CT2Error(message)


class _FailureNotifier(ray.train.UserCallback):
    """Runs in Ray Train's controller process, so it prints through the outbox."""

    def __init__(self, directory: Location, error_file: Location) -> None:
        self.outbox, self.error_file = Outbox(directory), error_file

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        with contextlib.suppress(OSError):  # an error here would end the restarts
            if not self.error_file.get_info():
                reason = "; ".join(sorted(set(map(_get_last_line, worker_exceptions.values()))))
                self.outbox.put_message(f"train: a worker failed ({reason})")


def _get_last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2].removeprefix("ct2.errors.CT2Error: ")
