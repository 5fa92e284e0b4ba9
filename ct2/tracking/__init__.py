"""MLflow runs and the model registry."""

import os
from typing import Any

from ct2.errors import require_extra
from ct2.models.directory import ModelDirectory
from ct2.models.spec import ModelSpec

_MLFLOW_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SKIP_PIP_REQUIREMENTS_CHECK": "true",  # the check runs pip
    "MLFLOW_UV_AUTO_DETECT": "false",  # it copies the current directory's uv.lock into a model
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",  # the URL may contain a password
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    # MLflow's retries take minutes, even for a wrong address. `retry_request` replaces them.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
}


def configure_mlflow() -> None:
    """Disables MLflow's telemetry and console output. Call it before importing MLflow."""
    os.environ.update(_MLFLOW_DEFAULTS | dict(os.environ))


def flatten_model_spec(spec: ModelSpec) -> dict[str, Any]:
    """Returns the architecture and the decoding as `model.` parameters, without unset fields."""
    fields = spec.architecture.model_dump(mode="json") | spec.decoding.model_dump()
    return {f"model.{name}": value for name, value in fields.items() if value is not None}


def download_registered_model(uri: str, tracking_uri: str | None = None) -> ModelDirectory:
    """Resolves a `models:/` URI. MLflow is imported only here, because it is optional."""
    configure_mlflow()
    with require_extra("pipeline"):
        from ct2.tracking.registry import download_model

    return download_model(uri, tracking_uri)
