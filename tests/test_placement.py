"""Requests for workers, on the session's Ray. test_autoscaling.py has those that add nodes."""

import os

import pyarrow as pa
import pytest
import ray
import torch

from ct2.cluster import placement, resources
from ct2.cluster.datasets import map_tables, map_tables_in_actors
from ct2.cluster.placement import Placement, request_workers
from ct2.cluster.resources import check_shared_path, get_capacity
from ct2.cluster.session import leave_job_directory, open_session
from ct2.errors import CT2Error, UsageError
from ct2.hardware import find_cuda_error
from ct2.storage import LocalPath

pytestmark = pytest.mark.usefixtures("ray_cluster")
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


def test_embedded_ray_rejects_more_workers_than_cpus_without_waiting():
    cpu_count = get_capacity("CPU")
    assert request_workers("infer", None, False, 999) == (cpu_count, False, cpu_count)
    with pytest.raises(UsageError, match=f"infer.workers is 999, .* {cpu_count} CPUs"):
        request_workers("infer", 999, False)


@without_gpu
def test_embedded_ray_rejects_a_gpu_request_and_names_the_flag():
    with pytest.raises(UsageError, match=r"train.gpu is true, .* --train.gpu false"):
        request_workers("train", None, True)


@without_gpu
def test_a_missing_gpu_is_requested_until_the_timeout_and_then_released(capfd):
    with open_session(timeout=0.1), pytest.raises(CT2Error, match=r"2 GPUs .* cluster.timeout"):
        request_workers("evaluate", 2, True)
    assert "waiting for the cluster to provide 2 GPUs (it has 0)" in capfd.readouterr().out
    groups = ray.util.placement_group_table().values()
    requests = [group for group in groups if group["bundles"][0] == {"GPU": 1}]
    assert [(len(group["bundles"]), group["state"]) for group in requests] == [(2, "REMOVED")]


@without_gpu
def test_an_unusable_gpu_is_an_error_if_requested_and_otherwise_reported(monkeypatch, capfd):
    monkeypatch.setattr(placement, "get_capacity", lambda resource: 1)
    monkeypatch.setattr(placement, "_probe_gpu", find_cuda_error)
    with pytest.raises(CT2Error, match=r"infer.gpu is true, but torch .* cannot use the GPU"):
        request_workers("infer", None, True)
    assert not request_workers("infer", None, None).gpu
    assert "infer: using CPUs, because torch" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("node", "worker_count", "gpu", "expected"),
    [
        ({"CPU": 16}, 1, False, 16),
        ({"CPU": 16}, 4, False, 4),
        ({"CPU": 16}, 32, False, 1),
        ({"CPU": 4}, 2, False, 4),
        ({"CPU": 12, "GPU": 1}, 8, True, 12),
        ({"CPU": 32, "GPU": 4}, 1, True, 8),
        ({"GPU": 2}, 2, True, 1),
    ],
)
def test_threads_come_from_the_node_of_the_worker(monkeypatch, node, worker_count, gpu, expected):
    monkeypatch.setattr(placement, "get_node_resources", lambda: node)
    monkeypatch.setattr(placement, "get_capacity", lambda resource: 32 if worker_count > 4 else 16)
    assert Placement(worker_count, gpu, worker_count).get_thread_count() == expected


def test_a_cpu_actor_has_no_visible_gpu_and_sizes_its_threads():
    workers = request_workers("evaluate", 1, False)

    def describe_worker(table):
        devices = os.environ["CUDA_VISIBLE_DEVICES"]
        return pa.table({"devices": [devices], "threads": [workers.get_thread_count()]})

    [table] = map_tables_in_actors(lambda: describe_worker, [pa.table({"index": [0]})], 1)
    assert table.to_pylist() == [{"devices": "", "threads": get_capacity("CPU")}]


def test_workers_repeat_the_check_of_a_shared_path(tmp_path):
    with open_session(timeout=60):
        check_shared_path("workdir", LocalPath(str(tmp_path / "work")), writable=True)
        (tmp_path / "work").rename(tmp_path / "unmounted")
        with pytest.raises(UsageError, match=r"workdir .* is not shared with the node"):
            list(map_tables(lambda table: table, [pa.table({"index": [0]})]))
        (tmp_path / "unmounted").rename(tmp_path / "work")
    assert not list((tmp_path / "work").iterdir())


def test_a_process_leaves_only_the_working_directory_of_a_job(tmp_path, monkeypatch):
    (job_directory := tmp_path / "runtime_resources/package").mkdir(parents=True)
    for directory, expected in ((tmp_path, str(tmp_path)), (job_directory, "/")):
        monkeypatch.chdir(directory)
        leave_job_directory()
        assert os.getcwd() == expected
    os.chdir(job_directory)
    job_directory.rmdir()
    leave_job_directory()
    assert os.getcwd() == "/"


def test_the_driver_reenters_a_directory_that_a_node_replaced(tmp_path, monkeypatch):
    def replace_directory(reference):
        ray.get(reference)
        directory.rmdir()
        directory.mkdir()

    (directory := tmp_path / "package").mkdir()
    monkeypatch.chdir(directory)
    monkeypatch.setattr(resources, "get_result", replace_directory)
    with open_session(timeout=60):
        check_shared_path("workdir", LocalPath(str(tmp_path)))
    assert os.getcwd() == str(directory)
