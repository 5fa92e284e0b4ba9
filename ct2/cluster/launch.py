"""Starts embedded Ray so that it stays on this machine, or joins a running cluster."""

import contextlib
import logging
import os
import secrets
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from ct2.errors import CT2Error
from ct2.hardware import get_cpu_count

# For embedded mode and tests only: these would break a real cluster.
LOOPBACK_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # Ray sends a report even when disabled
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback only
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` uploads the current directory, data included
}


def configure_ray(embedded: bool) -> None:
    """Sets Ray's environment variables. Call it before importing Ray."""
    if embedded:
        os.environ.update(LOOPBACK_ENVIRONMENT)
        for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):  # Ray's own clients prefer them
            os.environ.pop(name, None)
        os.environ["RAY_AUTH_MODE"] = "token"
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # silences the C++ core
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "1")


@contextlib.contextmanager
def create_isolated_home() -> Iterator[Path]:
    """Creates a home directory for Ray's processes, with links to the real one's dotfiles.

    A head without `ray_bootstrap_config.yaml` in its home probes the clouds' metadata addresses.
    """
    with tempfile.TemporaryDirectory(prefix="ct2-") as name:
        home = Path(name)
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        with contextlib.suppress(OSError):  # so that the workers' downloads outlive this directory
            (Path.home() / ".cache").mkdir(exist_ok=True)
        for entry in Path.home().glob(".*"):
            (home / entry.name).symlink_to(entry)
        yield home


@contextlib.contextmanager
def connect_ray(address: str | None) -> Iterator[None]:
    """Without an address, starts embedded Ray, and stops all of its processes on exit."""
    import ray

    with contextlib.ExitStack() as stack:
        muted = stack.enter_context(_mute_output())
        if ray.is_initialized():
            pass  # the caller's own cluster
        elif address:
            stack.callback(ray.shutdown)
            _join_cluster(address)
        else:
            home = stack.enter_context(create_isolated_home())
            stack.callback(_stop_embedded_ray, set(psutil.Process().children(recursive=True)))
            _start_embedded_ray(home)
        muted.close()
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray's own handler aborts
        _silence_ray_data()
        yield


def describe_authentication_error(address: str) -> str:
    return (
        f"Ray authentication failed at {address}: set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN to the "
        "cluster's token, or RAY_AUTH_MODE=disabled if the cluster has no authentication"
    )


def _join_cluster(address: str) -> None:
    import ray

    environment = {"worker_process_setup_hook": "ct2.cluster.session.leave_job_directory"}
    try:
        ray.init(address, runtime_env=environment, logging_level=logging.ERROR, log_to_driver=False)
    except ray.exceptions.AuthenticationError:
        raise CT2Error(describe_authentication_error(address)) from None
    except (ConnectionError, RuntimeError) as error:
        if (cause := str(error.__cause__ or error)).startswith("Version mismatch"):
            raise CT2Error(
                f"{cause}A driver needs the same Ray and Python versions as its cluster. Install "
                "them, or submit jobs with --cluster.address http://HEAD:8265"
            ) from None
        raise CT2Error(f"cannot reach the Ray cluster at {address}: {error}") from None


def _mute_output() -> contextlib.ExitStack:
    """Redirects the file descriptors, because Ray's C++ core prints to them at startup."""
    stack = contextlib.ExitStack()
    devnull = stack.enter_context(open(os.devnull, "wb"))  # noqa: SIM115
    for stream in (1, 2):
        saved = os.dup(stream)
        stack.callback(os.close, saved)
        stack.callback(os.dup2, saved, stream)
        os.dup2(devnull.fileno(), stream)
    return stack


def _start_embedded_ray(home: Path) -> None:
    import ray

    cpu_count = get_cpu_count()  # Ray detects a container's CPU limit, but not an affinity mask
    # A socket's path is limited to 107 bytes, and TMPDIR can be long.
    os.environ.setdefault("RAY_TMPDIR", f"/tmp/ct2-{os.getuid()}")
    original_home, os.environ["HOME"] = str(Path.home()), str(home)
    try:
        ray.init(
            "local",
            num_cpus=cpu_count if cpu_count != os.cpu_count() else None,
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
    finally:
        os.environ["HOME"] = original_home


def _stop_embedded_ray(existing_processes: set[psutil.Process]) -> None:
    import ray

    ray_processes = set(psutil.Process().children(recursive=True)) - existing_processes
    # Ray's own shutdown leaves some processes running, so they are killed here.
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        ray.shutdown()
    finally:
        for process in ray_processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(list(ray_processes), timeout=1)
        signal.signal(signal.SIGINT, previous)


def _silence_ray_data() -> None:
    from ray.data import DataContext

    context = DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    # The stages report failures themselves; Ray's own log files keep the detail.
    for name in ("ray", "ray.data", "ray.train"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
