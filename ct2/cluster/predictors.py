"""Runs a model on the cluster. Its weights go through the object store, so workers need no hub."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import ray

from ct2.cluster.resources import get_result
from ct2.hardware import Precision, select_worker_device
from ct2.inference.pipeline import NetworkInput, Prediction, PredictorInfo
from ct2.models.directory import ModelDirectory
from ct2.models.spec import ModelSpec

if TYPE_CHECKING:
    from ct2.inference.torch_predictor import TorchPredictor

_MIN_COMPILED_PHOTOS = 100_000  # per actor; a smaller batch would not repay the compilation


@dataclass(frozen=True)
class SharedModel:
    spec: ModelSpec
    weights: ray.ObjectRef
    info: PredictorInfo

    @classmethod
    def upload(cls, model: ModelDirectory, gpu: bool) -> SharedModel:
        from ct2.inference.torch_predictor import get_predictor_info
        from ct2.models.tensor_files import serialize_tensors
        from ct2.models.weights import load_network

        network = load_network(model)
        weights = ray.put(serialize_tensors(network.state_dict()))
        return cls(model.spec, weights, get_predictor_info(network, gpu))

    def load_predictor(self, thread_count: int, precision: Precision = "auto") -> TorchPredictor:
        import torch

        from ct2.inference.torch_predictor import TorchPredictor
        from ct2.models.tensor_files import deserialize_tensors
        from ct2.models.weights import build_network

        torch.set_num_threads(thread_count)
        network = build_network(self.spec, deserialize_tensors(ray.get(self.weights)), "the model")
        return TorchPredictor.optimize(network, None, precision)


class RemotePredictor:
    """Sends each batch to one of several model actors, which exit when no copy of this remains."""

    def __init__(
        self, model: SharedModel, actor_count: int, photo_count: int, gpus_per_actor: int = 1
    ) -> None:
        actor_class: Any = ray.remote(num_cpus=0, max_restarts=2, max_task_retries=2)(_ModelActor)
        self.info, actor_class = model.info, actor_class.options(num_gpus=gpus_per_actor)
        arguments = model, gpus_per_actor > 0, photo_count >= _MIN_COMPILED_PHOTOS * actor_count
        self._actors = [actor_class.remote(*arguments) for _ in range(actor_count)]

    def predict(self, inputs: Sequence[NetworkInput]) -> list[Prediction]:
        return get_result(random.choice(self._actors).predict.remote(inputs))


class _ModelActor:
    def __init__(self, model: SharedModel, gpu: bool, should_compile: bool) -> None:
        self.model, self.gpu, self.should_compile = model, gpu, should_compile

    @cached_property
    def predictor(self) -> TorchPredictor:
        """Loaded on the first call, because an error in `__init__` would only restart the actor."""
        select_worker_device(self.gpu)
        predictor = self.model.load_predictor(thread_count=1)
        if self.should_compile:
            predictor.compile_network()
        return predictor

    def predict(self, inputs: Sequence[NetworkInput]) -> list[Prediction]:
        return self.predictor.predict(inputs)
