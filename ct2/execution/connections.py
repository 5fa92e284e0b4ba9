"""The connections that the stages of one command share. Each opens on first use."""

import contextlib
import os
from functools import cache, cached_property
from typing import TYPE_CHECKING

from ct2.cluster.launch import connect_ray
from ct2.cluster.session import open_session
from ct2.config.recipe import Recipe
from ct2.errors import UsageError
from ct2.models.directory import ModelDirectory
from ct2.storage import LocalPath, parse_location
from ct2.tracking import configure_mlflow, download_registered_model

if TYPE_CHECKING:
    from mlflow import MlflowClient


class Connections(contextlib.ExitStack):
    def __init__(self, recipe: Recipe, ray_address: str | None = None) -> None:
        """Without `ray_address`, Ray is embedded."""
        super().__init__()
        configure_mlflow()
        self.ray_address, self.workdir = ray_address, parse_location(recipe.workdir)
        self.configured_tracking_uri = recipe.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI")
        self.start_ray = cache(lambda: self._connect_ray(recipe.cluster.timeout))
        # Cached, so that a command uses one model even if an alias moves meanwhile.
        self.resolve_uri = cache(self._download_model)

    @property
    def tracking_uri(self) -> str:
        if not self.configured_tracking_uri and not isinstance(self.workdir, LocalPath):
            raise UsageError("a workdir on S3 needs tracking.uri or MLFLOW_TRACKING_URI")
        return self.configured_tracking_uri or f"sqlite:///{self.workdir / 'mlflow.db'}"

    @cached_property
    def mlflow(self) -> MlflowClient:
        from ct2.tracking.client import create_client

        return create_client(self.tracking_uri)

    def has_registry(self) -> bool:
        return bool(self.configured_tracking_uri or (self.workdir / "mlflow.db").get_info())

    def _connect_ray(self, timeout: float) -> None:
        self.enter_context(connect_ray(self.ray_address))
        self.enter_context(open_session(timeout if self.ray_address else None))

    def _download_model(self, uri: str) -> ModelDirectory:
        return download_registered_model(uri, self.tracking_uri)
