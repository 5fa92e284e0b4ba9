"""The training loop, with logging, validation and checkpoints."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
import psutil
import torch
import torch.distributed as dist

from ct2.color.colorfulness import compute_colorfulness
from ct2.color.lab import to_gray
from ct2.errors import CT2Error
from ct2.images.page import Page
from ct2.images.sheet import render_contact_sheet
from ct2.inference.pipeline import colorize_arrays
from ct2.metrics.pixels import compute_psnr
from ct2.storage import Location
from ct2.training.checkpoints import load_latest_checkpoint, save_checkpoint
from ct2.training.forward_pass import Batch
from ct2.training.trainer import Trainer


class StepReport(NamedTuple):
    step: int
    metrics: dict[str, float]
    contact_sheet: bytes | None = None  # gray, colorized and original validation photos


def run_training(
    trainer: Trainer,
    iter_batches: Callable[[int], Iterable[Batch]],
    checkpoint_directory: Location,
    validation: Sequence[tuple[np.ndarray, str]],
    log_report: Callable[[StepReport], None],
) -> None:
    """Resumes from the latest checkpoint. `iter_batches(step)` yields this worker's batches.

    Only rank 0 logs, saves and validates. `validation` holds photos with their captions.
    """
    if state := load_latest_checkpoint(checkpoint_directory):
        trainer.load_state_dict(state)
    settings, saved_step, logged_step = trainer.settings, trainer.step, trainer.step
    loss_sums = torch.zeros(len(trainer.loss_weights), device=trainer.device)
    if trainer.step == trainer.rank == 0 and validation:
        log_report(_validate(trainer, validation, StepReport(0, {})))
    start_time, wait_seconds = time.perf_counter(), 0.0
    for batch, seconds in _time_batches(iter_batches(trainer.step)):
        wait_seconds += seconds
        loss_sums += trainer.train_step(batch)
        step = trainer.step
        should_log, should_validate, should_save = (
            step % every == 0 or step == trainer.total_steps
            for every in (settings.log_every, settings.validate_every, settings.checkpoint_every)
        )
        if not (should_log or should_validate or should_save):
            continue
        if trainer.world_size > 1:
            dist.all_reduce(loss_sums)
        if not loss_sums.isfinite().all() or (should_save and not trainer.has_finite_parameters()):
            raise CT2Error(
                f"the loss is not finite by step {step}; lower train.lr, or set train.clip"
                + (f". The checkpoint of step {saved_step} is kept" if saved_step else "")
            )
        if trainer.rank == 0:
            step_count, seconds = step - logged_step, time.perf_counter() - start_time
            metrics = _compute_loss_metrics(trainer, (loss_sums / step_count).tolist())
            metrics |= {
                "photos_per_second": step_count * settings.batch_size / seconds,
                "data_wait_fraction": wait_seconds / seconds,
                "gradient_norm": trainer.gradient_norm.item(),
                "memory_gb": _measure_memory(trainer.device) / 1e9,
            }
            report = StepReport(step, metrics)
            # Logged before saving, because a run that resumes here does not repeat this step.
            log_report(_validate(trainer, validation, report) if should_validate else report)
            if should_save:
                save_checkpoint(checkpoint_directory, trainer.state_dict())
        saved_step = step if should_save else saved_step
        logged_step, start_time, wait_seconds = step, time.perf_counter(), 0.0
        loss_sums.zero_()


def _time_batches(batches: Iterable[Batch]) -> Iterator[tuple[Batch, float]]:
    """Yields each batch with the seconds spent waiting for it."""
    start_time = time.perf_counter()
    for batch in batches:
        yield batch, time.perf_counter() - start_time
        start_time = time.perf_counter()


def _measure_memory(device: torch.device) -> int:
    """Returns the peak bytes allocated on a GPU, or else this process's resident bytes."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return psutil.Process().memory_info().rss


def _compute_loss_metrics(trainer: Trainer, values: list[float]) -> dict[str, float]:
    losses = dict(zip(trainer.loss_weights, values, strict=True))
    return {f"loss_{name}": value for name, value in losses.items()} | {
        "loss": sum(weight * losses[name] for name, weight in trainer.loss_weights.items()),
        "learning_rate": trainer.settings.get_learning_rate(trainer.step - 1, trainer.total_steps),
    }


def _validate(
    trainer: Trainer, photos: Sequence[tuple[np.ndarray, str]], report: StepReport
) -> StepReport:
    if not photos:
        return report
    originals, captions = zip(*photos, strict=True)
    grays = [to_gray(original) for original in originals]
    with trainer.use_averaged_weights():
        colorized = colorize_arrays(grays, captions, trainer.module.predictor)
    grays = [Page(gray).to_rgb8() for gray in grays]
    metrics = report.metrics | {
        "val_psnr": fmean(map(compute_psnr, colorized, originals, strict=True)),
        "val_psnr_gray": fmean(map(compute_psnr, grays, originals, strict=True)),
        "val_colorfulness": fmean(map(compute_colorfulness, colorized)),
        "val_colorfulness_original": fmean(map(compute_colorfulness, originals)),
    }
    rows = list(zip(grays, colorized, originals, strict=True))[:12]
    return StepReport(report.step, metrics, render_contact_sheet(rows))
