"""Runs, aliases and error handling on a real MLflow store, without Ray."""

import json
import shutil
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from ct2 import CT2Error
from ct2.console import print_message
from ct2.tracking import aliases, configure_mlflow, registry
from ct2.tracking.client import TrackingRejectedError, create_client, retry_request
from ct2.tracking.commit import find_commit
from ct2.tracking.runs import StageRun, open_run


@pytest.fixture(scope="module")
def store_uri(tmp_path_factory):
    configure_mlflow()
    return f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db"


@pytest.fixture
def client(store_uri):
    return create_client(store_uri)


@pytest.fixture
def open_stage_run(client, tmp_path):
    def open_stage(stage, fingerprint="1", artifact_location=str(tmp_path)):
        name, is_training = tmp_path.name, stage != "infer"
        return open_run(
            client, name, artifact_location, name, name, stage, fingerprint, is_training
        )

    return open_stage


@pytest.fixture
def server():
    """Responds with each of its `statuses` and `body`, and then with an empty result."""
    configure_mlflow()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status = instance.statuses.pop(0) if instance.statuses else 200
            self.send_response(status)
            self.end_headers()
            self.wfile.write(b"{}" if status == 200 else instance.body)

        do_POST = do_PUT = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as instance:
        instance.statuses, instance.body = [], b"<html>error</html>"
        instance.uri = f"http://127.0.0.1:{instance.server_port}"
        threading.Thread(target=instance.serve_forever, args=[0.01], daemon=True).start()
        yield instance
        instance.shutdown()


@pytest.mark.parametrize("body", [b"<html>error</html>", b'{"detail": "error"}'])
@pytest.mark.parametrize("status", [400, 401, 403, 413, 422])
def test_a_4xx_response_is_not_retried(server, status, body):
    server.statuses, server.body = [status], body
    with pytest.raises(TrackingRejectedError):
        retry_request(create_client(server.uri).search_experiments)


@pytest.mark.parametrize("status", [408, 429, 500, 503, 507])
def test_a_transient_status_is_retried_even_in_the_first_request(server, status, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    server.statuses = [status] * 5
    assert retry_request(create_client(server.uri).search_experiments, is_first_request=True) == []
    assert not server.statuses


def test_a_413_for_an_artifact_is_a_warning(client, open_stage_run, server, capsys):
    run = open_stage_run("train", artifact_location=f"{server.uri}/artifacts")
    server.statuses = [413] * 9
    run.log_file("sheet.jpg", b"data")
    run.log_metrics({"loss": 1})
    assert "could not log sheet.jpg" in (output := capsys.readouterr().out)
    assert "413" in output and "retrying" not in output
    assert client.get_run(run.id).data.metrics == {"loss": 1}


def test_a_stage_resumes_after_its_parent_or_its_own_run_was_deleted(client, open_stage_run):
    first = open_stage_run("train")
    client.delete_run(first.workflow_id)
    second = open_stage_run("train")
    assert second.id == first.id and second.workflow_id != first.workflow_id
    assert client.get_run(second.id).data.tags["mlflow.parentRunId"] == second.workflow_id

    client.delete_run(second.id)
    second.log_metrics({"loss": 1})  # deleted while it runs
    second.set_status("FINISHED")
    third = open_stage_run("train")
    third.set_status("FINISHED")
    assert third.id != second.id
    assert client.get_run(third.id).info.status == "FINISHED"


def test_a_failed_batch_does_not_change_a_workflow_run(client, open_stage_run):
    (train := open_stage_run("train")).set_status("FINISHED")
    for fingerprint in "112":  # the first batch, its resumption, and another batch
        batch = open_stage_run("infer", fingerprint)
        assert client.get_run(train.workflow_id).info.status == "FINISHED"
        batch.set_status("FAILED")
    runs = client.search_runs([train.experiment_id])
    assert sorted((run.data.tags["ct2.stage"], run.info.status) for run in runs) == [
        ("infer", "FAILED"), ("infer", "FAILED"), ("train", "FINISHED"), ("workflow", "FINISHED")
    ]  # fmt: skip


def test_a_missing_artifact_or_run_is_not_an_error(client, open_stage_run):
    """The evaluation of a champion from an older ct2 has no per-photo scores."""
    run = open_stage_run("evaluate")
    run.log_file("scores.json", b"{}")
    with registry.download_run_file(client, run.id, "scores.json") as file:
        assert file.read() == b"{}"
    for run_id in (run.id, "0" * 32):
        with registry.download_run_file(client, run_id, "photo-scores.parquet") as file:
            assert file is None


def test_the_printed_url_of_a_run_has_no_credentials(server, capsys):
    client = create_client(server.uri.replace("//", "//ada:secret@"))
    print_message(StageRun(client, "abc", "1", None).describe_location())
    assert capsys.readouterr().out == f"{server.uri}/#/experiments/1/runs/abc\n"


@pytest.fixture
def model_name(client, tmp_path):
    """A registered model with three versions: the champion, a spare one, and the challenger."""
    client.create_registered_model(name := tmp_path.name)
    for _ in range(3):
        client.create_model_version(name, str(tmp_path), tags={aliases.BASELINE_TAG: "1"})
    aliases.set_champion(client, name, "1", "promote", "first")
    aliases.move_alias(client, name, registry.CHALLENGER, "3", "promote", "better")
    return name


def test_approvals_and_rollbacks_leave_a_history(store_uri, model_name, run_cli, monkeypatch):
    flags = "--tracking.uri", store_uri, "--promote.name", model_name
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "ada")
    assert "is version 3, not 2" in run_cli("approve", *flags, "--version", 2, status=1)
    assert "version 3, after 1" in run_cli("approve", *flags, "--version", 3, "--reason", "good")
    assert "has no challenger" in run_cli("approve", *flags, status=1)
    assert "version 1, after 3" in run_cli("rollback", *flags, "--reason", "[b]green[/b] skin")
    assert "already the champion" in run_cli("rollback", *flags, "--to", 1)
    assert "[b]green[/b] skin" in run_cli("versions", *flags)
    document = json.loads(run_cli("versions", *flags, "--json"))
    assert [version["aliases"] for version in document["versions"]] == [["champion"], [], []]
    keys = "action", "alias", "from", "to", "reason"
    assert [tuple(map(change.get, keys)) for change in document["history"]] == [
        ("promote", "champion", None, 1, "first"),
        ("promote", "challenger", None, 3, "better"),
        ("approve", "champion", 1, 3, "good"),
        ("rollback", "champion", 3, 1, "[b]green[/b] skin"),
    ]
    assert document["history"][-1]["user"].startswith("ada@")


def test_a_challenger_is_not_approved_over_another_champion(client, model_name):
    aliases.roll_back_champion(client, model_name, "2", "")
    with pytest.raises(CT2Error, match="has not compared version 3 with the current champion"):
        aliases.approve_challenger(client, model_name, None, "")
    aliases.roll_back_champion(client, model_name, "3", "")
    assert registry.get_aliases(client, model_name) == {"champion": "3"}


def test_a_newer_history_is_refused(client, model_name):
    client.set_registered_model_tag(model_name, "ct2.history.9", '{"format_version": 2}')
    with pytest.raises(CT2Error, match="newer ct2"):
        aliases.list_alias_changes(client, model_name)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_commit_is_never_that_of_an_unrelated_repository(tmp_path, monkeypatch):
    def run_git(*arguments):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments]
        return subprocess.check_output(command, text=True).strip()

    monkeypatch.chdir(tmp_path)
    checkout, installed = tmp_path / "ct2", tmp_path / "site-packages/ct2"
    for package in (checkout, installed):
        package.mkdir(parents=True)
        (package / "__init__.py").touch()
    run_git("init", "-q")
    run_git("commit", "-q", "--allow-empty", "-m", "unrelated")
    assert find_commit(checkout) is find_commit(installed) is None
    run_git("add", ".")
    run_git("commit", "-q", "-m", "ct2")
    assert find_commit(checkout) == (commit := run_git("rev-parse", "HEAD"))
    assert find_commit(installed) is None
    (checkout / "new.py").touch()
    assert find_commit(checkout) == f"{commit}-dirty"
    (installed / "COMMIT").write_text("abc")
    assert find_commit(installed) == "abc"
