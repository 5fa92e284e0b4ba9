"""Stage 4: scores the trained model beside the gray input and the champion."""

from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from ct2.console import print_message
from ct2.data.entry import Entry
from ct2.data.tables import read_table
from ct2.execution.context import StageContext
from ct2.execution.dataset import ShardedDataset
from ct2.execution.records import Record
from ct2.execution.task import StageTask
from ct2.metrics import CHAMPION, MODEL, RETENTION
from ct2.stages.evaluate import scoring

if TYPE_CHECKING:
    from ct2.tracking.runs import StageRun


def check_evaluate(context: StageContext) -> None:
    """Raises if a score that is requested, or that the gate will need, cannot be computed."""
    scoring.require_true_colors(context.recipe.evaluate)
    metrics = _select_metrics(context, _find_champion(context))
    scoring.load_extractors(context.recipe.evaluate, metrics)
    if context.stage.name != "shard":
        dataset = ShardedDataset(context.workdir, context.require_record("shard"))
        list_validation_photos(context, dataset)


def run_evaluate(context: StageContext) -> Record:
    shard, train = upstream = list(map(context.require_record, ("shard", "train")))
    fid_stamp = scoring.get_fid_stamp(context.recipe.evaluate)
    latest, promotion = map(context.read_latest_record, ("evaluate", "promote"))
    if latest and promotion and promotion.upstream.get("evaluate") == latest.result:
        # The gate has judged this evaluation, so a new champion is no reason to repeat it.
        task = StageTask(context, upstream, latest.outputs["champion"], fid_stamp)
        if task.record:
            return task.reuse_record(task.record)
    champion = _find_champion(context)
    if champion and champion["digest"] == train.result:
        champion = None
    task = StageTask(context, upstream, champion, fid_stamp)
    if task.record:
        return task.reuse_record(task.record)

    context.stop_dry_run(task)
    dataset, metrics = ShardedDataset(context.workdir, shard), _select_metrics(context, champion)
    photos, subject = list_validation_photos(context, dataset), f"model {train.result}"
    with task.start_run() as run:
        dataset.log_splits(run, "val")
        models = {MODEL: context.open_trained_model(train)}
        models |= {CHAMPION: context.resolve_model(champion["uri"])} if champion else {}
        baseline = f"the champion {champion['uri']}" if champion else "no champion"
        print_message(f"evaluate: scoring {subject} against {baseline}")
        measured = scoring.measure_photos(task, photos, [], models, metrics)
        contents = pa.array([photo.stamp for photo in photos])  # a shard's stamp is the pixel hash
        table = measured.photo_table.add_column(1, "content", contents)
        if champion and (retention := _estimate_retention(run, champion["evaluation"], table)):
            measured.summary["scores"][RETENTION] = retention
        measured.summary.update(subject=subject, data=dataset.describe_source("val"))
        measured = measured._replace(photo_table=table)
        scoring.publish_evaluation(task, run, measured, champion["uri"] if champion else None)
        return task.write_record(run, task.fingerprint, champion=champion, **measured.summary)


def list_validation_photos(context: StageContext, dataset: ShardedDataset) -> list[Entry]:
    settings = context.recipe.evaluate
    rows = dataset.get_val_files() if settings.protocol == "val5k" else dataset.get_split("val")
    return scoring.select_photos(settings, dataset.build_entries(rows))


def _find_champion(context: StageContext) -> dict[str, str] | None:
    from ct2.tracking.registry import DIGEST_TAG, EVALUATION_TAG, find_version_by_alias

    name = context.recipe.promote.name
    if not (version := find_version_by_alias(context.connections.mlflow, name)):
        return None
    return {
        "uri": f"models:/{name}/{version.version}",
        "digest": version.tags.get(DIGEST_TAG, ""),
        "evaluation": version.tags.get(EVALUATION_TAG, ""),
    }


def _select_metrics(context: StageContext, champion: dict[str, str] | None) -> set[str]:
    """PSNR favors desaturated images, so the gate compares with the champion by LPIPS."""
    return {*context.recipe.evaluate.metrics, *(["lpips"] if champion else [])}


def _estimate_retention(
    run: StageRun, champion_run_id: str, table: pa.Table
) -> dict[str, dict[str, float]]:
    """Returns the differences on the photos of the champion's own evaluation, if it saved them."""
    from ct2.metrics.photo_scores import PHOTO_SCORES_FILE, estimate_differences
    from ct2.tracking.registry import download_run_file

    if not champion_run_id:
        return {}
    with download_run_file(run.client, champion_run_id, PHOTO_SCORES_FILE) as file:
        known = read_table(file)["content"].to_pylist() if file else []
    return estimate_differences(
        table.filter(pc.field("content").isin(pa.array(known, pa.string())))
    )
