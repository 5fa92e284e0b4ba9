"""Logs a model directory as an MLflow LoggedModel with the pyfunc flavor."""

import base64
import io
import tempfile
from pathlib import Path

import mlflow
import pandas as pd
from mlflow import MlflowClient
from mlflow.entities import LoggedModel, LoggedModelOutput, Run
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from PIL import Image

from ct2.inference.options import ColorizeOptions
from ct2.models.directory import ModelDirectory
from ct2.storage import parse_location
from ct2.tracking import flatten_model_spec
from ct2.tracking.registry import DIGEST_TAG
from ct2.tracking.requirements import list_pinned_dependencies, write_wheel
from ct2.tracking.runs import COMMIT_TAG, DIRTY_TAG, format_param

_PARAM_TYPES = {"string": "string", "number": "double", "integer": "long", "boolean": "boolean"}


def log_model(client: MlflowClient, run: Run, model: ModelDirectory) -> LoggedModel:
    """Logs `model` as an output of `run`. Resumes an earlier attempt's LoggedModel."""
    experiment_id, run_id, digest = run.info.experiment_id, run.info.run_id, model.spec.digest
    query = f"source_run_id = '{run_id}' AND tags.`{DIGEST_TAG}` = '{digest}'"
    if not (logged := next(iter(client.search_logged_models([experiment_id], query)), None)):
        tags = {key: run.data.tags[key] for key in run.data.tags.keys() & {COMMIT_TAG, DIRTY_TAG}}
        params = {key: format_param(value) for key, value in flatten_model_spec(model.spec).items()}
        logged = client.create_logged_model(
            experiment_id, "model", run_id, tags | {DIGEST_TAG: digest}, run.data.params | params
        )
        client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, step=0)])
    with tempfile.TemporaryDirectory() as temporary:
        description = Model(logged.artifact_location, run_id, model_id=logged.model_id)
        save_pyfunc(model, Path(temporary, "model"), description)
        client.log_model_artifacts(logged.model_id, f"{temporary}/model")
    return client.finalize_logged_model(logged.model_id, "READY")


def save_pyfunc(model: ModelDirectory, path: Path, description: Model | None = None) -> None:
    """Saves a model from code, so that nothing is pickled."""
    with tempfile.TemporaryDirectory() as temporary:
        directory = parse_location(temporary) / "model"
        ModelDirectory.write(directory, model.spec, model.read_weights())
        wheel = write_wheel(Path(temporary))
        mlflow.pyfunc.save_model(
            str(path),
            mlflow_model=description,
            python_model=str(Path(__file__).parents[1] / "pyfunc.py"),
            artifacts={"model": str(directory)},
            code_paths=[str(wheel)],
            pip_requirements=[*list_pinned_dependencies(), f"code/{wheel.name}"],
            signature=_build_signature(),
            input_example=_build_input_example(),
        )


def _build_signature() -> ModelSignature:
    """Has no input schema: MLflow would reject a PIL image, and turn other photos into a table."""
    params = [
        ParamSpec(name, _PARAM_TYPES[field.get("anyOf", [field])[0]["type"]], field["default"])
        for name, field in ColorizeOptions.model_json_schema()["properties"].items()
    ]
    return ModelSignature(outputs=Schema([ColSpec("string")]), params=ParamSchema(params))


def _build_input_example() -> pd.DataFrame:
    Image.linear_gradient("L").resize((32, 32)).save(buffer := io.BytesIO(), "PNG")
    return pd.DataFrame({"photo": [base64.b64encode(buffer.getvalue()).decode()]})
