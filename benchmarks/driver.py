"""The peak memory and the CPU time of the driver of `ct2 infer`, on photos that do not exist.

The command runs twice: into an empty destination, and then with 1% more photos. Generators replace
the listings of the source and the destination, and a stub replaces the workers. Without `--ray`, no
cluster is started, and the stub runs in this process; its CPU time is subtracted.
"""

import argparse
import contextlib
import hashlib
import json
import resource
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import Mock, patch

from ct2.batch.job import Job, Output, Result, Status
from ct2.batch.ownership import create_receipt
from ct2.storage import FileInfo, LocalPath


def iter_file_infos(count: int, mtime: int) -> Iterator[FileInfo]:
    """Yields names of 45 characters, 1,000 per directory, in another order than the sorted one."""
    for index in range(count):
        digits = hashlib.blake2b(index.to_bytes(8), digest_size=8).hexdigest()
        yield FileInfo(
            f"collection/box-{index // 1000:05d}/scan{digits}.jpg", 1, _build_stamp(digits, mtime)
        )


def write_no_outputs(job: Job, outputs: Collection[Output], predictor: object) -> list[Result]:
    """Returns what `write_outputs` would, but reads and writes no file."""
    results = []
    for output in outputs:
        receipt = create_receipt(job, output, [output.name.encode()])
        stamp = _build_stamp(output.name[-20:-4], mtime=2)
        receipt = receipt._replace(output_hash=receipt.source_hash[::-1], output_stamp=stamp)
        results.append(output.build_result(receipt, Status.NEW))
    return results


@contextlib.contextmanager
def simulate_files(directory: Path, source_count: int, output_count: int) -> Iterator[None]:
    """Makes `directory/in` and `directory/out` list that many files."""
    list_files = LocalPath.list_files
    listings = {f"{directory}/in": (source_count, 1), f"{directory}/out": (output_count, 2)}

    def list_simulated_files(root: LocalPath, *arguments: Any) -> Iterable[FileInfo]:
        listing = listings.get(root.path)
        return iter_file_infos(*listing) if listing else list_files(root, *arguments)

    (directory / "in").mkdir(exist_ok=True)
    with patch.object(LocalPath, "list_files", list_simulated_files):
        yield


def _build_stamp(digits: str, mtime: int) -> str:
    return f"{digits[:6]}-18{mtime}{digits[3:]}-18{mtime}{digits[3:]}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.driver", description=__doc__)
    parser.add_argument("count", type=int, help="the number of photos")
    parser.add_argument("--ray", action="store_true", help="run the stub in Ray's actors")
    arguments = parser.parse_args()

    from ct2.cluster import launch

    launch.configure_ray(embedded=True)

    from benchmarks.case import run_cli
    from ct2.stages.infer import workers

    stub_seconds = 0.0

    def write_table(job: Job, predictor: object, table: Any) -> Any:
        from benchmarks.driver import write_no_outputs
        from ct2.stages.infer import workers  # the actor's own, in which nothing is replaced

        with patch.object(workers, "write_outputs", write_no_outputs):
            return workers._write_table(job, predictor, table)

    def run_stub_actors(job: Job, model: object, settings: object, outputs: Any) -> Iterator:
        return workers.run_actors(job, outputs, Mock, actor_count=2)

    def map_tables(create_function: Callable, tables: Iterable, *_: Any, **__: Any) -> Iterator:
        nonlocal stub_seconds
        function = create_function()
        for table in list(tables):  # Ray Data also holds all of them
            start_time = time.thread_time()
            result = function(table)
            stub_seconds += time.thread_time() - start_time
            yield result

    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ct2-"))).resolve()
        replacements: dict[str, Callable] = {
            "ct2.stages.infer.sheet.is_more_private": lambda *_: True
        }
        if arguments.ray:
            replacements["ct2.stages.infer.workers._write_table"] = write_table
        else:
            replacements |= {
                "ct2.execution.connections.connect_ray": lambda *_: contextlib.nullcontext(),
                "ct2.cluster.resources.check_shared_path": lambda *_, **__: None,
                "ct2.stages.infer.workers.write_outputs_on_cluster": run_stub_actors,
                "ct2.stages.infer.workers.map_tables_in_actors": map_tables,
                "ct2.stages.infer.workers.write_outputs": write_no_outputs,
            }
        for name, replacement in replacements.items():
            stack.enter_context(patch(name, replacement))
        flags = "--infer.source", directory / "in", "--infer.dest", directory / "out"
        count = arguments.count
        for label, counts in ("first", (count, 0)), ("resumed", (count + count // 100, count)):
            start_time, stub_seconds = time.process_time(), 0.0
            with simulate_files(directory, *counts):
                run_cli(
                    "infer", "--workdir", directory / "work", "--infer.model", "starter", *flags
                )
            seconds = time.process_time() - start_time - stub_seconds
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
            record = json.loads((directory / "work/infer/latest.json").read_text())["outputs"]
            print(
                f"{label} run: {record['new']:,} new, {record['unchanged']:,} unchanged; "
                f"{seconds:.0f} CPU seconds, peak RSS so far {peak:.2f} GB",
                flush=True,
            )


if __name__ == "__main__":
    main()
