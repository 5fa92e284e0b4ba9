"""Times every stage and interface on your photos, and prints medians, memory and the hardware."""

import argparse
import multiprocessing
import os
import platform
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import local, peers, scale, stages
from benchmarks.case import Case, Setup
from ct2.hardware import get_cpu_count

CASES: dict[str, Case] = {
    f"{module.__name__.partition('.')[2]}.{name.removeprefix('benchmark_')}": case
    for module in (local, stages, scale, peers)
    for name, case in vars(module).items()
    if name.startswith("benchmark_")
}


def measure_case(name: str, setup: Setup) -> list[tuple[str, float, float]]:
    """Returns each label's median seconds per item, and the peak memory so far in GB."""
    times, peaks = dict[str, list[float]](), {}
    for label, items, run, repeats in CASES[name](setup):
        seconds = []
        for _ in range(repeats):
            start = time.perf_counter()
            run()
            seconds.append((time.perf_counter() - start) / items)
        times.setdefault(label, []).extend(seconds[1:] or seconds)
        peaks[label] = get_peak_memory()
    return [(label, statistics.median(times[label]), peaks[label]) for label in times]


def get_peak_memory() -> float:
    """Returns the GPU's peak in GB if the case used one, or else its largest process's."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 2**30
    processes = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    return max(resource.getrusage(who).ru_maxrss for who in processes) / 2**20


def describe_hardware() -> str:
    import torch

    from ct2.hardware import get_default_device, should_use_bf16

    device = get_default_device()
    names = torch.cpu.get_capabilities().get("cpu_name", platform.processor())
    gpu = f", {torch.cuda.get_device_name()}" if device.type == "cuda" else ""
    precision = "bf16" if should_use_bf16(device, "auto") else "fp32"
    return f"{get_cpu_count()} cores of {names}{gpu}, {precision}, torch {torch.__version__}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("photos", type=Path, help="a directory of color JPEGs")
    parser.add_argument("--only", nargs="+", default=[""], help=f"prefixes of: {', '.join(CASES)}")
    parser.add_argument("--count", type=int, default=2000, help="photos for the stages")
    parser.add_argument("--authors", type=Path, help="a checkout of shuchenweng/CT2")
    parser.add_argument("--ddcolor", type=Path, help="a checkout of piddnad/DDColor")
    arguments = parser.parse_args()
    photos = sorted(
        p for p in arguments.photos.resolve().rglob("*") if p.suffix.lower() in (".jpg", ".jpeg")
    )
    if not photos:
        parser.error(f"{arguments.photos} holds no JPEGs")
    checkouts = [path and path.resolve() for path in (arguments.authors, arguments.ddcolor)]
    context = multiprocessing.get_context("spawn")  # a process for each case, for its peak memory
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        print(
            pool.submit(describe_hardware).result(),
            f"\n{'':58}{'ms each':>10}{'a second':>10}{'GB':>6}",
        )
        for name in (name for name in CASES if name.startswith(tuple(arguments.only))):
            with tempfile.TemporaryDirectory(prefix="ct2-") as temp_directory:
                os.environ["PYTHONWARNINGS"] = "ignore"
                setup = Setup(photos, Path(temp_directory), arguments.count, *checkouts)
                for label, seconds, peak in pool.submit(measure_case, name, setup).result():
                    print(
                        f"{label:58}{1000 * seconds:10.3f}{1 / seconds:10.1f}{peak:6.2f}",
                        flush=True,
                    )
