"""Ray Train's torch backend for embedded mode, in which nothing may listen beyond loopback."""

import uuid
from dataclasses import dataclass
from typing import Any

import ray.train
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.torch import TorchConfig


@dataclass
class FileRendezvousConfig(TorchConfig):
    """Uses a file in `directory`, because torch's TCP store listens on every interface."""

    directory: str = ""

    @property
    def backend_cls(self) -> type:
        return _FileRendezvousBackend


class _FileRendezvousBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        if len(worker_group) > 1:
            url = f"file://{backend_config.directory}/{uuid.uuid4().hex}"
            worker_group.execute(_init_process_group, backend=backend_config.backend, url=url)


def _init_process_group(backend: str, url: str) -> None:
    rank, size = ray.train.get_context().get_world_rank(), ray.train.get_context().get_world_size()
    dist.init_process_group(backend, url, rank=rank, world_size=size)
