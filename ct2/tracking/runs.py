"""One MLflow run for each stage, nested under one for the workflow."""

import getpass
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from itertools import batched
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, Run, RunTag

from ct2.errors import CT2Error
from ct2.tracking.client import find_entity, retry_request, translate_errors, warn_on_rejection
from ct2.tracking.commit import DIRTY_SUFFIX, find_commit

COMMIT_TAG, DIRTY_TAG = "mlflow.source.git.commit", "mlflow.source.git.dirty"
_PARENT_TAG = "mlflow.parentRunId"


@dataclass(frozen=True)
class StageRun:
    """A request that MLflow rejects gives a warning, because the workdir has the stage's output."""

    client: MlflowClient
    id: str
    experiment_id: str
    workflow_id: str | None  # the parent run, if it takes this run's status

    def describe_location(self) -> str:
        uri = self.client.tracking_uri
        if uri.startswith("http"):
            return f"{uri.rstrip('/')}/#/experiments/{self.experiment_id}/runs/{self.id}"
        return f"{self.id} in {uri}"

    def log_settings(self, params: Mapping[str, Any], tags: Mapping[str, Any]) -> None:
        """MLflow parameters are immutable, so a resumed run keeps its existing ones."""

        def send_request() -> None:
            logged = self.client.get_run(self.id).data.params
            new_params = [Param(k, format_param(v)) for k, v in params.items() if k not in logged]
            run_tags = [RunTag(key, format_param(value)) for key, value in tags.items()]
            self.client.log_batch(self.id, [], new_params, run_tags)

        _send_request("the settings", send_request)

    def log_dataset(self, context: str, digest: str, uri: str, photo_count: int) -> None:
        source, profile = json.dumps({"uri": uri}), json.dumps({"photos": photo_count})
        dataset = Dataset(context, digest, "local", source, profile=profile)
        dataset_input = DatasetInput(dataset, [InputTag("mlflow.data.context", context)])
        _send_request("the dataset", lambda: self.client.log_inputs(self.id, [dataset_input]))

    def log_metrics(self, metrics: Mapping[str, float], model_id: str | None = None) -> None:
        """`model_id` also attaches the metrics to that LoggedModel."""
        _send_request("the metrics", lambda: self.log_history([(0, metrics)], model_id))

    def log_history(
        self, steps: Iterable[tuple[int, Mapping[str, float]]], model_id: str | None = None
    ) -> None:
        """Does not retry, and raises if the request is rejected."""
        now = int(time.time() * 1000)
        metrics = (
            Metric(key, float(value), now, step, model_id)
            for step, row in steps
            for key, value in row.items()
        )
        with translate_errors():
            for batch in batched(metrics, 1000, strict=False):
                self.client.log_batch(self.id, batch)

    def get_logged_steps(self, key: str) -> set[int]:
        with translate_errors():
            return {metric.step for metric in self.client.get_metric_history(self.id, key)}

    def log_file(self, name: str, data: bytes, retry: bool = True) -> None:
        with tempfile.TemporaryDirectory() as temporary, warn_on_rejection(name):
            directory, _, file_name = name.rpartition("/")
            (path := Path(temporary) / file_name).write_bytes(data)
            send_request = partial(self.client.log_artifact, self.id, str(path), directory or None)
            retry_request(send_request) if retry else send_request()

    def set_status(self, status: str) -> None:
        """Does not retry."""
        for run_id in filter(None, (self.id, self.workflow_id)):
            with warn_on_rejection(f"the status of run {run_id}"):
                self.client.set_terminated(run_id, status)


def open_run(
    client: MlflowClient,
    experiment: str,
    artifact_location: str | None,
    workdir_id: str,
    workflow_name: str,
    stage: str,
    fingerprint: str,
    is_training_stage: bool,
) -> StageRun:
    """Resumes the run with this fingerprint, or creates one.

    Only a training stage creates a workflow run, or changes the status of one.
    """
    existing = client.get_experiment_by_name(experiment)
    if existing and existing.lifecycle_stage != "active":
        raise CT2Error(f"the MLflow experiment {experiment} was deleted; set tracking.experiment")
    create_experiment = partial(client.create_experiment, experiment, artifact_location)
    experiment_id = existing.experiment_id if existing else create_experiment()
    source_tags = _build_source_tags()

    def find_latest_run(tags: dict[str, str]) -> Run | None:
        query = " and ".join(f"tags.`{key}` = '{value}'" for key, value in tags.items())
        runs = client.search_runs([experiment_id], query, max_results=1)  # newest first
        return runs[0] if runs else None

    def create_run(name: str, tags: dict[str, str]) -> Run:
        return client.create_run(experiment_id, tags=tags | source_tags, run_name=name)

    workflow_tags = {"ct2.workdir": workdir_id, "ct2.stage": "workflow"}
    stage_tags = workflow_tags | {"ct2.stage": stage, "ct2.fingerprint": fingerprint}
    run = find_latest_run(stage_tags) or create_run(stage, stage_tags)
    run_id, parent_id = run.info.run_id, run.data.tags.get(_PARENT_TAG)
    if not (parent := parent_id and find_active_run(client, parent_id)):
        parent = find_latest_run(workflow_tags)
        # A stage that runs a second time, on other inputs, starts a new workflow run.
        if not parent or f"ct2.ran.{stage}" in parent.data.tags:
            parent = create_run(workflow_name, workflow_tags) if is_training_stage else None
        if parent:
            client.set_tag(run_id, _PARENT_TAG, parent.info.run_id)
            client.set_tag(parent.info.run_id, f"ct2.ran.{stage}", run_id)
    workflow_id = parent.info.run_id if parent and is_training_stage else None
    for running_id in filter(None, (run_id, workflow_id)):
        client.update_run(running_id, "RUNNING")
    return StageRun(client, run_id, experiment_id, workflow_id)


def find_active_run(client: MlflowClient, run_id: str) -> Run | None:
    """Returns None for a run that was deleted, or that is in another store."""
    run = find_entity(lambda: client.get_run(run_id))
    return run if run and run.info.lifecycle_stage == "active" else None


def get_user_name() -> str:
    return os.environ.get("MLFLOW_TRACKING_USERNAME") or getpass.getuser()


def format_param(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _build_source_tags() -> dict[str, str]:
    tags = {
        "mlflow.user": get_user_name(),
        "mlflow.source.name": "ct2",
        "ct2.version": metadata.version("ct2"),
    }
    if commit := find_commit():
        tags[COMMIT_TAG] = commit.removesuffix(DIRTY_SUFFIX)
        tags[DIRTY_TAG] = json.dumps(commit.endswith(DIRTY_SUFFIX))
    return tags


def _send_request(subject: str, call: Callable[[], object]) -> None:
    with warn_on_rejection(subject):
        retry_request(call)
