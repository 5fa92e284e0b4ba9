"""Finds, creates and downloads model versions."""

import atexit
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import mlflow
from mlflow import MlflowClient
from mlflow.entities import LoggedModel
from mlflow.entities.model_registry import ModelVersion

from ct2.errors import CT2Error, UsageError
from ct2.models.directory import SPEC_FILE, WEIGHTS_FILE, ModelDirectory
from ct2.storage import Location, parse_location
from ct2.tracking.client import create_client, find_entity, retry_request, translate_errors

CHAMPION, CHALLENGER = "champion", "challenger"
DIGEST_TAG, EVALUATION_TAG = "ct2.digest", "run.evaluate"
_MODEL_PATH = "artifacts/model"
_URI = re.compile(r"models:/([^/@]+)(?:@([\w-]+)|/(\d+|latest))/?")


def list_versions(client: MlflowClient, name: str) -> list[ModelVersion]:
    query = f'name = "{name}"' if "'" in name else f"name = '{name}'"
    versions, token = list[ModelVersion](), None
    while token != "":
        send_request = partial(client.search_model_versions, query, 1000, page_token=token)
        page = retry_request(send_request, is_first_request=True)
        versions, token = [*versions, *page], page.token or ""
    return sorted(versions, key=lambda version: int(version.version))


def find_version_by_digest(client: MlflowClient, name: str, digest: str) -> ModelVersion | None:
    return next((v for v in list_versions(client, name) if v.tags.get(DIGEST_TAG) == digest), None)


def find_version_by_alias(
    client: MlflowClient, name: str, alias: str = CHAMPION
) -> ModelVersion | None:
    def send_request() -> ModelVersion | None:
        number = get_aliases(client, name).get(alias)
        return client.get_model_version(name, number) if number else None

    return retry_request(send_request, is_first_request=True)


def get_aliases(client: MlflowClient, name: str) -> dict[str, str]:
    """Returns the version that each alias points to."""
    model = find_entity(lambda: client.get_registered_model(name))
    return {alias: str(version) for alias, version in model.aliases.items()} if model else {}


def create_version(client: MlflowClient, name: str, model: LoggedModel) -> ModelVersion:
    """The version's run is the source run of `model`."""
    if not find_entity(lambda: client.get_registered_model(name)):
        client.create_registered_model(name, description="Colorizes photographs with CT².")
    tags = {DIGEST_TAG: model.tags[DIGEST_TAG]}
    version = client.create_model_version(
        name, model.model_uri, model.source_run_id, tags, model_id=model.model_id
    )
    link = json.dumps([{"name": name, "version": version.version}])  # MLflow's UI reads it
    client.set_logged_model_tags(model.model_id, {"mlflow.modelVersions": link})
    return version


@contextmanager
def download_run_file(client: MlflowClient, run_id: str, name: str) -> Iterator[Location | None]:
    """Yields a temporary copy of a run's artifact, or None if the run or the file does not exist."""

    def send_request() -> Location | None:
        files = find_entity(lambda: client.list_artifacts(run_id)) or []
        if name not in (file.path for file in files):
            return None
        return parse_location(client.download_artifacts(run_id, name, directory))

    with tempfile.TemporaryDirectory() as directory:
        yield retry_request(send_request)


def download_model(uri: str, tracking_uri: str | None) -> ModelDirectory:
    if not (match := _URI.fullmatch(uri)):
        raise UsageError(f"{uri} must have the form models:/NAME@ALIAS or models:/NAME/VERSION")
    if not (tracking_uri or mlflow.is_tracking_uri_set() or os.path.exists("mlflow.db")):
        raise UsageError(f"{uri} needs MLFLOW_TRACKING_URI: a URL or sqlite:///WORKDIR/mlflow.db")
    client = create_client(tracking_uri or mlflow.get_tracking_uri())
    name, alias, number = match.groups()
    if alias:
        version = find_version_by_alias(client, name, alias)
    else:
        numbered = [v for v in list_versions(client, name) if number in ("latest", str(v.version))]
        version = numbered[-1] if numbered else None
    if version is None:
        raise CT2Error(f"{uri} is not in the registry at {mlflow.get_tracking_uri()}")
    path = tempfile.mkdtemp(prefix="ct2-model-")
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    with translate_errors():
        source = client.get_model_version_download_uri(version.name, version.version)
        for file in (SPEC_FILE, WEIGHTS_FILE):
            mlflow.artifacts.download_artifacts(f"{source}/{_MODEL_PATH}/{file}", dst_path=path)
    return ModelDirectory.open(parse_location(path), f"models:/{name}/{version.version}")
