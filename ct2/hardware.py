"""Selects the device, precision, allocator settings and worker limits for this machine."""

import contextlib
import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Literal

from ct2.errors import CT2Error

if TYPE_CHECKING:
    import torch

Precision = Literal["auto", "fp32", "bf16"]
_MIN_DRIVERS = {"12": 525, "13": 580}  # NVIDIA driver releases, by CUDA major version


def get_default_device() -> torch.device:
    import torch

    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def find_cuda_error() -> str | None:
    """Runs a CUDA kernel. If that fails, returns the cause and the driver that torch requires."""
    import torch

    try:
        torch.ones(1, device="cuda").item()
    except (RuntimeError, AssertionError) as error:  # a build without CUDA raises AssertionError
        cause = str(error).strip().partition("\n")[0]
        message = f"torch {torch.__version__} cannot use the GPU of {platform.node()}: {cause}"
        if not torch.version.cuda:
            return message
        major = torch.version.cuda.partition(".")[0]
        driver = f" ({_MIN_DRIVERS[major]} or later)" if major in _MIN_DRIVERS else ""
        return f"{message}\nThis build of torch requires an NVIDIA driver for CUDA {major}{driver}."
    return None


def select_worker_device(gpu: bool) -> None:
    """Makes `get_default_device` return the requested kind of device, in a new process."""
    if not gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray leaves a node's GPUs visible to CPU workers
    elif error := find_cuda_error():
        raise CT2Error(error)


def should_use_bf16(device: torch.device, precision: Precision) -> bool:
    """For "auto", true only with native bf16 support: emulated bf16 is much slower than fp32."""
    import torch

    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


def get_cpu_count() -> int:
    return os.process_cpu_count() or 1


def tune_allocator() -> None:
    """Stops glibc from unmapping large buffers, whose page faults cost a third of the run time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 256 << 20)
        libc.mallopt(mmap_threshold, 32 << 20)


@cache
def configure_worker_process() -> None:
    """Prepares a process that shares the machine with one other worker per core."""
    import cv2

    tune_allocator()
    cv2.setNumThreads(1)
    gc.freeze()  # the imported modules are never garbage, so scanning them is wasted


@contextlib.contextmanager
def pause_gc() -> Iterator[None]:
    """Disables garbage collection, which would repeatedly scan new long-lived objects."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def get_memory_worker_limit() -> int:
    """Returns how many workers fit in memory, at 2 GiB each for a 100-megapixel scan."""
    import psutil

    return max(1, psutil.virtual_memory().total // (2 << 30))
