"""Which training failures are retried, and how each one is reported."""

import errno
import os

import pytest
import ray.train
import torch
import torch.distributed as dist
from ray.train.v2._internal import exceptions as ray_exceptions
from support import TINY_RECIPE, write_scenes

from ct2.config.recipe import Train
from ct2.errors import CT2Error
from ct2.stages.train import driver, failures, worker
from ct2.storage.files import StorageUnavailableError

SLOW_DOWN = "When creating key 'a' in bucket 'b': AWS Error SLOW_DOWN during PutObject operation"
NCCL_MESSAGE = "NCCL error in: NCCLUtils.cpp:77, unhandled system error\nLast error:\nno /dev/shm\n"


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (StorageUnavailableError(errno.EIO, "SlowDown"), True),
        (OSError(SLOW_DOWN), True),
        (OSError("AWS Error UNKNOWN (HTTP status 503) during HeadObject operation"), True),
        (dist.DistBackendError(NCCL_MESSAGE), True),
        (RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer"), True),
        (ray.exceptions.ActorDiedError(), True),
        (OSError(errno.ENOSPC, "No space left on device"), False),
        (OSError("AWS Error ACCESS_DENIED during PutObject operation"), False),
        (torch.OutOfMemoryError(), False),
        (CT2Error("a shard is corrupt"), False),
        (RuntimeError("mat1 and mat2 shapes cannot be multiplied"), False),
    ],
)
def test_only_outages_and_lost_processes_are_transient(error, expected):
    assert failures.is_transient(error) == expected


def test_only_a_start_timeout_means_that_the_cluster_lacks_resources():
    timeout, lost, nccl = map(
        ray.train.ControllerError,
        (
            ray_exceptions.WorkerGroupStartupTimeoutError(2),
            ray_exceptions.WorkerGroupStartupFailedError("a node died"),
            dist.DistBackendError(NCCL_MESSAGE),
        ),
    )
    assert list(map(failures.is_start_timeout, (timeout, lost, nccl))) == [True, False, False]
    assert list(map(failures.is_transient_in_driver, (timeout, lost, nccl))) == [True, True, False]
    assert failures.summarize_error(nccl).endswith("system error Last error: no /dev/shm")


def compile_without_compiler(*_):
    def compile_graph(*_):
        raise RuntimeError("Failed to find C compiler")

    torch.compile(torch.nn.Linear(1, 1), backend=compile_graph)(torch.ones(1))


def test_a_compile_failure_is_permanent_and_shows_its_cause():
    with pytest.raises(RuntimeError) as raised:
        compile_without_compiler()
    assert not failures.is_transient(raised.value)
    assert failures.describe_permanent_error(raised.value) == (
        "torch.compile failed: RuntimeError: Failed to find C compiler\n"
        "To train without it, pass --train.compile false."
    )


def test_the_cache_directory_is_expanded_with_the_home_of_the_caller(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert worker.resolve_cache_directory(Train(cache="~/x")) == tmp_path / "x"


@pytest.fixture
def train_command(ray_cluster, run_cli, tmp_path):
    """The arguments of `ct2 train`, in a new workdir that has shards and statistics."""
    (recipe := tmp_path / "tiny.yaml").write_text(TINY_RECIPE)
    photos = write_scenes(tmp_path / "photos", range(20))
    arguments = recipe, "--workdir", tmp_path / "work", "--data.train", photos
    arguments += "--data.val_share", 0.3
    run_cli("shard", *arguments)
    run_cli("stats", *arguments)
    return "train", *arguments


def patch_training(monkeypatch, train_model):
    def run_worker(config):  # runs in the worker's process
        worker._train_model = train_model
        worker.run_worker(config)

    monkeypatch.setattr(driver, "run_worker", run_worker)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="NCCL fails only without a GPU")
def test_an_nccl_failure_ends_the_training_with_its_cause(train_command, run_cli, monkeypatch):
    config_class = driver.FileRendezvousConfig
    monkeypatch.setattr(driver, "FileRendezvousConfig", lambda _, **k: config_class("nccl", **k))
    output = run_cli(*train_command, "--train.workers", 2, status=1)
    assert "cannot start the training workers" in output and "nccl" in output.lower()
    assert "restarting" not in output


@pytest.mark.slow
def test_an_outage_is_retried_and_a_compile_failure_is_not(
    train_command, run_cli, monkeypatch, tmp_path
):
    log = tmp_path / "attempts"

    def train_model(job, placement):
        with log.open("a") as file:
            print(worker.resolve_cache_directory(job.settings), file=file)
        if len(log.read_text().splitlines()) == 1:
            raise StorageUnavailableError(errno.EIO, "SlowDown")
        torch.compile(torch.nn.Linear(1, 1), backend=lambda *_: 1 / 0)(torch.ones(1))

    patch_training(monkeypatch, train_model)
    output = run_cli(*train_command, "--train.cache", "~/x", status=1)
    assert "a worker failed (StorageUnavailableError: [Errno 5] SlowDown)" in output
    assert "torch.compile failed: ZeroDivisionError" in output
    assert log.read_text().splitlines() == [os.path.expanduser("~/x")] * 2
