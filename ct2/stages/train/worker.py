"""The function that each Ray Train worker runs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray.train.torch
import torch

from ct2.cluster.data_loader import iter_training_batches
from ct2.cluster.placement import Placement
from ct2.config.recipe import Train
from ct2.data.captioned import get_first_caption
from ct2.data.prepare import decode_jpeg
from ct2.data.sampler import Sampler
from ct2.data.shards import Member, read_spans
from ct2.errors import CT2Error
from ct2.hardware import configure_worker_process
from ct2.metrics.protocol import crop_center
from ct2.models.directory import ModelDirectory
from ct2.models.weights import load_network
from ct2.stages.train import failures
from ct2.stages.train.outbox import Outbox
from ct2.storage import Location, get_cache_directory
from ct2.training.forward_pass import Batch
from ct2.training.initial_model import read_vgg_weights
from ct2.training.loop import run_training
from ct2.training.objectives import build_objectives
from ct2.training.trainer import Trainer


@dataclass(frozen=True)
class WorkerJob:
    settings: Train
    total_steps: int
    initial_model: ModelDirectory
    sampler: Sampler
    validation: list[Member]
    checkpoint_directory: Location
    storage: Location  # Ray Train's own files

    @property
    def error_file(self) -> Location:
        """Holds the message of an error that a restart would only repeat."""
        return self.storage / "error.txt"


def resolve_cache_directory(settings: Train) -> Path:
    return Path(settings.cache or get_cache_directory() / "features").expanduser().absolute()


def run_worker(config: dict[str, Any]) -> None:
    job: WorkerJob = ray.get(config["job"])
    if job.error_file.get_info():  # returning ends Ray Train's restarts
        return
    try:
        _train_model(job, config["placement"])
    except Exception as error:
        if failures.is_transient(error):  # the driver prints the traceback's last line
            raise CT2Error(failures.summarize_error(error)) from error
        message = failures.describe_permanent_error(error)
        job.error_file.write(message.encode(errors="backslashreplace"))
        if ray.train.get_context().get_world_size() > 1:  # the other workers wait for this one
            raise


def _train_model(job: WorkerJob, placement: Placement) -> None:
    configure_worker_process()
    torch.set_num_threads(thread_count := placement.get_thread_count())
    settings, device = job.settings, ray.train.torch.get_device()
    cache = resolve_cache_directory(settings)
    network = load_network(job.initial_model, settings.dropout, settings.drop_path)
    objectives = build_objectives(
        network.config, settings, read_vgg_weights(job.initial_model, settings)
    )
    sampler = replace(job.sampler, patch_size=network.encoder.patch_size)
    trainer = Trainer(network, objectives, settings, job.total_steps, device, cache)
    members = job.validation if trainer.rank == 0 else []
    jpegs = read_spans(job.sampler.workdir, [member.span for member in members])
    validation = [
        (crop_center(decode_jpeg(jpeg), 256), get_first_caption(member.captions))
        for jpeg, member in zip(jpegs, members, strict=True)
    ]

    def iter_batches(first_step: int) -> Iterator[Batch]:
        # One loader keeps up with training on a CPU. A GPU gets one for each of its CPUs.
        loader_count = max(2, thread_count) if device.type == "cuda" else 1
        steps, rank = range(first_step, job.total_steps), trainer.rank
        return iter_training_batches(sampler, steps, rank, trainer.world_size, loader_count)

    outbox = Outbox(job.checkpoint_directory)
    run_training(trainer, iter_batches, job.checkpoint_directory, validation, outbox.put_report)
