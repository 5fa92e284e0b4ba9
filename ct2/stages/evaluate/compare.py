"""`ct2 compare`: scores two models on the same photos, and shows their results side by side."""

from typing import Any

from ct2.cluster.resources import check_shared_path
from ct2.console import print_message
from ct2.data import sources
from ct2.data.entry import Entry
from ct2.errors import UsageError
from ct2.execution.context import StageContext
from ct2.execution.dataset import ShardedDataset
from ct2.execution.task import StageTask
from ct2.metrics import CHAMPION, MODEL, report
from ct2.stages.evaluate import list_validation_photos, scoring
from ct2.stages.evaluate.score import list_photos
from ct2.storage import parse_location

_SUBJECTS = {CHAMPION: "a", MODEL: "b"}  # differences are B minus A


def run_compare(
    context: StageContext, references: list[str], originals: str | None
) -> dict[str, Any]:
    """Returns the scores and the report's path. Without `originals`, uses the validation photos."""
    scoring.require_true_colors(settings := context.recipe.evaluate)
    models = dict(zip(_SUBJECTS, map(context.resolve_model, references), strict=True))
    names = {_SUBJECTS[k]: {"name": m.label, "digest": m.spec.digest} for k, m in models.items()}
    photos, source = _list_originals(context, originals)
    digest, metrics = sources.fingerprint_entries(photos), set[str]([*settings.metrics, "lpips"])
    task = StageTask(context, [], digest, names, scoring.get_fid_stamp(settings))
    if task.record:
        summary = task.reuse_record(task.record).outputs
    else:
        scoring.load_extractors(settings, metrics)
        with task.start_run() as run:
            context.connections.start_ray()
            check_shared_path("--originals", photos[0].file)
            run.log_dataset("originals", digest, source, len(photos))
            run.log_settings({f"model.{key}": model["name"] for key, model in names.items()}, {})
            measured = scoring.measure_photos(task, photos, [], models, metrics, CHAMPION)
            scores = {_SUBJECTS.get(k, k): v for k, v in measured.summary["scores"].items()}
            summary = {"models": names, "data": source} | measured.summary | {"scores": scores}
            page = report.render_comparison(
                summary, measured.accumulator, measured.galleries, measured.jpegs
            )
            table = measured.photo_table
            table = table.rename_columns(list(map(_rename_column, table.column_names)))
            scoring.save_results(task, run, summary, table, page)
            task.write_record(run, task.fingerprint, **summary)
    for key, model in names.items():
        print_message(f"{key.upper()}: {model['name']} (model {model['digest']})")
    scoring.print_scores(task, summary)
    print_message(report.describe_comparison(summary))
    return summary | {"report": str(task.directory / scoring.REPORT_FILE)}


def _list_originals(context: StageContext, originals: str | None) -> tuple[list[Entry], str]:
    if originals:
        source, recipe = parse_location(originals), context.recipe
        photos = list_photos(source, (context.workdir,), recipe.data.captions)
        return scoring.select_photos(recipe.evaluate, photos), str(source)
    if not (shard := context.read_latest_record("shard")):
        raise UsageError(
            f"{context.workdir} has no validation photos; set --originals, RECIPE or --workdir"
        )
    dataset = ShardedDataset(context.workdir, shard)
    return list_validation_photos(context, dataset), dataset.describe_source("val")


def _rename_column(column: str) -> str:
    subject, separator, metric = column.partition("/")
    return f"{_SUBJECTS.get(subject, subject)}{separator}{metric}"
