"""Stage 5: registers the model, and gives it an alias if it passes the gate."""

from mlflow.entities.model_registry import ModelVersion

from ct2.console import print_message
from ct2.errors import CT2Error
from ct2.execution.context import StageContext
from ct2.execution.dataset import SPLITS, ShardedDataset
from ct2.execution.records import Record
from ct2.execution.task import StageTask
from ct2.metrics import DIFFERENCE, MODEL, RETENTION, Scores, flatten_scores
from ct2.metrics.gate import describe_difference, list_gate_failures
from ct2.tracking import aliases, registry
from ct2.tracking.client import retry_request
from ct2.tracking.registry import CHALLENGER, CHAMPION
from ct2.tracking.runs import COMMIT_TAG, DIRTY_TAG, StageRun, find_active_run

_OUTCOMES = {
    CHAMPION: "it is the champion",
    CHALLENGER: "it is the challenger, until `ct2 approve` makes it the champion",
    None: "the gate rejected it",
}


def run_promote(context: StageContext) -> Record:
    shard, train, evaluation = map(context.require_record, ("shard", "train", "evaluate"))
    task, client = StageTask(context, [shard, train, evaluation]), context.connections.mlflow
    settings, name = context.recipe.promote, context.recipe.promote.name
    # The record alone is insufficient, because the tracking URI may have changed.
    if task.record and registry.find_version_by_digest(client, name, train.result):
        return task.reuse_record(task.record)

    context.stop_dry_run(task)
    _check_evaluation(context, train, evaluation)
    scores, dataset = evaluation.outputs["scores"], ShardedDataset(context.workdir, shard)
    failures = list_gate_failures(scores, settings.tolerance, settings.keep_colorfulness)
    reason = "; ".join(failures) or _describe_evidence(scores)
    verdict = {"gate": "rejected" if failures else "passed", "gate.reason": reason}
    tags = verdict | _build_tags(context, dataset, train, evaluation)
    with task.start_run() as run:
        dataset.log_splits(run, *SPLITS)
        version = retry_request(lambda: _register_model(context, run, train, tags))
        number = str(version.version)
        alias = retry_request(lambda: _assign_alias(context, number, not failures, reason))
        run.log_settings({}, verdict | {"version": number})
        run.log_metrics({"passed": not failures})
        run.log_metrics(flatten_scores({MODEL: scores[MODEL]}), _get_model_id(version))
        outputs = {"version": number, "objections": failures, "alias": alias}
        record = task.write_record(run, task.fingerprint, **outputs)
    print_message(f"promote: registered models:/{name}/{number}; {_OUTCOMES[alias]}: {reason}")
    return record


def _check_evaluation(context: StageContext, train: Record, evaluation: Record) -> None:
    """Raises unless `evaluation` has paired scores against the current champion."""
    name, baseline = context.recipe.promote.name, evaluation.outputs["champion"]
    champion = registry.find_version_by_alias(context.connections.mlflow, name)
    expected_digests = train.result, (baseline or {}).get("digest")
    if champion and champion.tags.get(registry.DIGEST_TAG, "") not in expected_digests:
        problem = "the champion has changed since the evaluation"
    elif baseline and DIFFERENCE not in evaluation.outputs["scores"]:
        problem = "the evaluation is from an older ct2, and has no paired scores"
    else:
        return
    (context.workdir / "promote" / "latest.json").delete()  # or else `evaluate` would be skipped
    raise CT2Error(f"{problem}; run `ct2 evaluate` again")


def _describe_evidence(scores: Scores) -> str:
    if DIFFERENCE not in scores:
        return "there was no other champion to compare with"
    evidence = describe_difference(scores[DIFFERENCE]["lpips"])
    if retention := scores.get(RETENTION, {}).get("lpips"):
        return f"{evidence}; on the champion's validation set, {describe_difference(retention)}"
    return f"{evidence}; none is known to be in the champion's validation set"


def _register_model(
    context: StageContext, run: StageRun, train: Record, tags: dict[str, str]
) -> ModelVersion:
    """Creates the version unless it exists, and sets its tags. It is safe to repeat."""
    from ct2.tracking.logged_model import log_model

    client, name = run.client, context.recipe.promote.name
    training_run = find_active_run(client, train.run_id)
    if not (version := registry.find_version_by_digest(client, name, train.result)):
        source_run = training_run or client.get_run(run.id)
        logged = log_model(client, source_run, context.open_trained_model(train))
        version = registry.create_version(client, name, logged)
    if not version.description:  # a user may have edited it
        client.update_model_version(name, version.version, _describe_version(context, train, tags))
    run_tags = training_run.data.tags if training_run else {}
    source_tags = {key: run_tags[key] for key in run_tags.keys() & {COMMIT_TAG, DIRTY_TAG}}
    for key, value in (tags | source_tags).items():
        client.set_model_version_tag(name, version.version, key, value)
    return version


def _assign_alias(context: StageContext, version: str, passed: bool, reason: str) -> str | None:
    client, settings = context.connections.mlflow, context.recipe.promote
    if not passed:
        aliases.remove_challenger(client, settings.name, version)  # it may have passed before
        return None
    if settings.approval == "automatic":
        aliases.set_champion(client, settings.name, version, "promote", reason)
    elif registry.get_aliases(client, settings.name).get(CHAMPION) != version:
        aliases.move_alias(client, settings.name, CHALLENGER, version, "promote", reason)
        return CHALLENGER
    return CHAMPION


def _get_model_id(version: ModelVersion) -> str | None:
    """Returns None for a version of an older ct2, whose source is a run's artifact."""
    _, is_logged_model, model_id = str(version.source).partition("models:/")
    return model_id if is_logged_model else None


def _describe_version(context: StageContext, train: Record, tags: dict[str, str]) -> str:
    architecture = context.open_trained_model(train).spec.architecture
    network = "L-CoDer" if architecture.text_encoder else "CT²"
    origin = "Trained"
    if digest := train.outputs["init"]:
        client, name = context.connections.mlflow, context.recipe.promote.name
        base = registry.find_version_by_digest(client, name, digest)
        origin = f"Fine-tuned from {f'version {base.version}' if base else f'model {digest}'}"
    return (
        f"{network} with the encoder {architecture.encoder}, at {architecture.size} px. "
        f"{origin} on {int(tags['data.train.photos']):,} photos. "
        f"Validation PSNR: {float(tags['score.psnr']):.2f} dB ({tags['score.protocol']})."
    )


def _build_tags(
    context: StageContext, dataset: ShardedDataset, train: Record, evaluation: Record
) -> dict[str, str]:
    baseline_uri = (evaluation.outputs["champion"] or {}).get("uri", "none")
    tags = {
        "recipe": context.resolved.name,
        "recipe.fingerprint": train.fingerprint,
        "run.train": train.run_id,
        registry.EVALUATION_TAG: evaluation.run_id,
        aliases.BASELINE_TAG: baseline_uri.rpartition("/")[2],
        "score.protocol": "{protocol}, {photos} photos".format_map(evaluation.outputs),
    }
    for split in SPLITS:
        tags[f"data.{split}"] = dataset.describe_source(split)
        tags |= {f"data.{split}.{key}": str(v) for key, v in dataset.record.outputs[split].items()}
    scores = flatten_scores(evaluation.outputs["scores"])
    shown = {key: v for key, v in scores.items() if not key.endswith(("_margin", "_photos"))}
    return tags | {f"score.{key}": f"{value:.6g}" for key, value in shown.items()}
