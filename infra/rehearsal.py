"""A test cluster on loopback: a Ray head with two worker nodes, S3 (moto) and MLflow.

    python infra/rehearsal.py DIRECTORY    # then, in another shell: source DIRECTORY/env

With --autoscale, the head starts alone, and Ray's autoscaler adds and removes the worker nodes.
S3 objects are kept in memory. Ctrl-C stops every service. Requires the `dev` extra.
"""

import argparse
import contextlib
import json
import os
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import boto3
import psutil

from ct2.cluster.launch import LOOPBACK_ENVIRONMENT, create_isolated_home

BIN = Path(sys.executable).parent
_START_TIMEOUT = 180  # seconds
# `ray start` cannot add a loopback-only node, so use the private API that Ray's tests use.
_NODE_SCRIPT = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

settings = RayParams(
    gcs_address=sys.argv[1], node_ip_address="127.0.0.1", num_cpus=1, min_worker_port=0,
    max_worker_port=0, dashboard_agent_listen_port=0, object_store_memory=500_000_000,
)
node = Node(settings, head=False)
print("Ray runtime started")
signal.pause()
"""


# The autoscaler's provider of local nodes, which Ray's tests use. It expects this head node ID.
_PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
_HEAD_NODE_ID = "f" * 51 + "00000"
_AUTOSCALER_ENVIRONMENT = {
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    "RAY_FAKE_CLUSTER": "1",
    "RAY_enable_autoscaler_v2": "1",  # as on KubeRay
    "RAY_CLOUD_INSTANCE_ID": _HEAD_NODE_ID,
    "RAY_OVERRIDE_NODE_ID_FOR_TESTING": _HEAD_NODE_ID,
}
CPU_NODE_TYPE = {"resources": {"CPU": 1}, "max_workers": 2}


def build_autoscaler_config(gcs_address: str, node_types: dict[str, dict]) -> dict:
    available = {"ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}}
    for name, node_type in node_types.items():
        resources = node_type["resources"] | {"object_store_memory": 500_000_000}
        available[name] = node_type | {"resources": resources, "node_config": {}, "min_workers": 0}
    phases = "initialization setup head_setup worker_setup head_start_ray worker_start_ray"
    return {f"{phase}_commands": [] for phase in phases.split()} | {
        "cluster_name": "rehearsal",
        "max_workers": sum(node_type["max_workers"] for node_type in node_types.values()),
        "idle_timeout_minutes": 2,
        "provider": {
            "type": "external",
            "module": _PROVIDER,
            "gcs_address": gcs_address,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "launch_multiple": True,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": available,
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
    }


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Rehearsal(contextlib.ExitStack):
    """Manages the services by name. `env` has the environment variables that clients need."""

    def __init__(self, directory: Path, node_types: dict[str, dict] | None = None) -> None:
        """With `node_types`, which are like CPU_NODE_TYPE, the cluster scales from zero nodes."""
        super().__init__()
        self.directory, self.node_types = directory.resolve(), node_types
        self.ports = {name: find_free_port() for name in ("s3", "mlflow", "gcs", "head")}
        self.processes: dict[str, subprocess.Popen] = {}
        self.env = LOOPBACK_ENVIRONMENT | {
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ADDRESS": f"http://127.0.0.1:{self.ports['head']}",
            "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{self.ports['mlflow']}",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "DAGSTER_DISABLE_TELEMETRY": "1",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports['s3']}",
            "AWS_ACCESS_KEY_ID": "rehearsal",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def up(self, *names: str) -> Rehearsal:
        self.directory.mkdir(parents=True, exist_ok=True)
        self.home = self.enter_context(create_isolated_home())
        ray_directory = tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp")
        self.ray_directory = self.enter_context(ray_directory)
        self.callback(lambda: [self.kill(name) for name in list(self.processes)])
        nodes = () if self.node_types else ("node1", "node2")
        for name in names or ("s3", "mlflow", "head", *nodes):
            self.start(name)
        return self

    def start(self, name: str) -> None:
        env = os.environ | self.env | {"HOME": str(self.home)}
        env["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
        del env["RAY_ADDRESS"]
        command = self.command(name)
        if name == "head" and self.node_types:
            config = build_autoscaler_config(f"127.0.0.1:{self.ports['gcs']}", self.node_types)
            (config_path := self.directory / "autoscaler.json").write_text(json.dumps(config))
            command += ["--autoscaling-config", str(config_path)]
            env |= _AUTOSCALER_ENVIRONMENT
        log_path = self.directory / f"{name}.log"
        with log_path.open("wb") as file:
            self.processes[name] = subprocess.Popen(
                command,
                env=env | {"PYTHONUNBUFFERED": "1"},
                cwd=self.directory,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        if name in ("s3", "mlflow"):
            self._wait_until_ready(name, lambda: _is_listening(self.ports[name]))
        else:
            self._wait_until_ready(name, lambda: b"Ray runtime started" in log_path.read_bytes())
        if name == "s3":
            self.s3().create_bucket(Bucket="ct2")

    def kill(self, name: str) -> None:
        process = self.processes.pop(name)
        with contextlib.suppress(psutil.NoSuchProcess):
            parent = psutil.Process(process.pid)
            for child in [parent, *parent.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
        process.wait()

    def s3(self) -> boto3.client:
        keys = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
        credentials = {key.lower(): self.env[key] for key in keys}
        return boto3.client(
            "s3", "us-east-1", endpoint_url=self.env["AWS_ENDPOINT_URL"], **credentials
        )

    def command(self, name: str) -> list[str]:
        ports = self.ports
        ray_start = (
            "ray start --block --node-ip-address 127.0.0.1 --object-store-memory 500000000 "
            f"--min-worker-port 0 --max-worker-port 0 --dashboard-agent-listen-port {find_free_port()}"
        )
        commands = {
            "s3": f"moto_server --host 127.0.0.1 --port {ports['s3']}",
            "mlflow": f"mlflow server --host 127.0.0.1 --port {ports['mlflow']} --workers 1 "
            "--backend-store-uri sqlite:///mlflow.db --artifacts-destination s3://ct2/mlflow",
            "head": f"{ray_start} --head --num-cpus 0 --port {ports['gcs']} "
            f"--temp-dir {self.ray_directory} "
            f"--dashboard-host 127.0.0.1 --dashboard-port {ports['head']}",
        }
        if name in commands:
            return commands[name].split()
        return [sys.executable, "-c", _NODE_SCRIPT, f"127.0.0.1:{ports['gcs']}"]

    def _wait_until_ready(self, name: str, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _START_TIMEOUT
        while not is_ready():
            if self.processes[name].poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{name} did not start; see {self.directory / name}.log")
            time.sleep(0.2)


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path, help="holds the logs and MLflow's database")
    parser.add_argument("--autoscale", action="store_true", help="start with zero worker nodes")
    arguments = parser.parse_args()
    cluster = Rehearsal(
        arguments.directory, {"cpu": CPU_NODE_TYPE} if arguments.autoscale else None
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), cluster:
        script = cluster.up().directory / "env"
        script.touch(0o600)
        script.write_text("".join(f"export {k}={shlex.quote(v)}\n" for k, v in cluster.env.items()))
        print(f"Ready. In another shell: source {script}", flush=True)
        signal.pause()
