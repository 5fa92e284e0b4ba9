"""Separates the training failures that a restart may fix from those that it would repeat."""

import textwrap
import traceback

import ray.exceptions
import ray.train
import torch
import torch.distributed as dist

from ct2.errors import CT2Error
from ct2.storage.s3_errors import is_storage_outage

# Ray does not export these two classes, so they are matched by name.
_START_TIMEOUT, _WORKER_LOST = "WorkerGroupStartupTimeoutError", "WorkerGroupStartupFailedError"
_COMPILER_MODULES = ("torch._dynamo", "torch._inductor", "triton")


def is_transient(error: BaseException) -> bool:
    """True if a worker's `error` comes from a storage outage, a lost process or a device fault."""
    if isinstance(error, ray.exceptions.RayTaskError):  # raised by a loader actor's own code
        return is_transient(error.cause)
    if isinstance(error, torch.OutOfMemoryError) or _is_compiler_error(error):
        return False
    classes = ray.exceptions.RayError, dist.DistError, torch.AcceleratorError
    is_gloo_error = isinstance(error, RuntimeError) and "gloo" in str(error).lower()
    is_network_error = isinstance(error, ConnectionError | TimeoutError)
    is_lost_peer = isinstance(error, classes) or is_gloo_error or is_network_error
    return is_lost_peer or is_storage_outage(error)


def describe_permanent_error(error: BaseException) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return "the GPU is out of memory; raise train.accumulate"
    if _is_compiler_error(error):
        cause = summarize_error(getattr(error, "inner_exception", error))
        return f"torch.compile failed: {cause}\nTo train without it, pass --train.compile false."
    if isinstance(error, CT2Error | OSError):
        return str(error)
    return f"a training worker failed:\n{''.join(traceback.format_exception(error)).strip()}"


def is_start_timeout(error: BaseException) -> bool:
    return type(get_cause(error)).__name__ == _START_TIMEOUT


def is_transient_in_driver(error: BaseException) -> bool:
    """True if the workers did not start for lack of nodes, or because of a storage outage."""
    cause = get_cause(error)
    return type(cause).__name__ in (_START_TIMEOUT, _WORKER_LOST) or is_storage_outage(cause)


def get_cause(error: BaseException) -> BaseException:
    """Removes Ray's wrappers."""
    if isinstance(error, ray.train.ControllerError):
        return get_cause(error.controller_failure)
    return get_cause(error.cause) if isinstance(error, ray.exceptions.RayTaskError) else error


def summarize_error(error: BaseException) -> str:
    """Joins the message's lines, because NCCL and the compilers spread the cause over several."""
    error = get_cause(error)
    text = str(error).partition("Set TORCHDYNAMO_VERBOSE")[0]
    return textwrap.shorten(f"{type(error).__name__}: {text}", 1000, placeholder=" ...")


def _is_compiler_error(error: BaseException) -> bool:
    return type(error).__module__.startswith(_COMPILER_MODULES)
