"""Scores photos on Ray Data, and writes the report. `evaluate`, `score` and `compare` use it."""

import json
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from ct2.config.recipe import Evaluate
from ct2.console import print_message, print_table, track_progress
from ct2.data.entry import Entry
from ct2.errors import UsageError
from ct2.execution.task import StageTask
from ct2.metrics import CHAMPION, DIFFERENCE, GRAY, MODEL, ORIGINAL, flatten_scores
from ct2.metrics.protocol import VAL5K_PHOTOS, VAL5K_SIZE
from ct2.models.directory import ModelDirectory
from ct2.storage import parse_location

if TYPE_CHECKING:
    from ct2.metrics.accumulator import MetricAccumulator
    from ct2.metrics.report import Gallery
    from ct2.tracking.runs import StageRun

REPORT_FILE = "report.html"


def select_photos(settings: Evaluate, photos: list[Entry]) -> list[Entry]:
    """Returns the photos that the protocol scores, in its order."""
    if "r_precision" in settings.metrics and not any(photo.caption for photo in photos):
        raise UsageError("r_precision needs captions; name them with --data.captions")
    ordered = sorted(photos, key=lambda photo: (photo.name.rpartition("/")[2], photo.name))
    if settings.protocol == "val5k":
        if len(photos) < VAL5K_PHOTOS or settings.size != VAL5K_SIZE or settings.photos:
            raise UsageError(
                f"evaluate.protocol val5k is {VAL5K_PHOTOS:,} photos at {VAL5K_SIZE} px, and there "
                f"are {settings.photos or len(photos):,} at {settings.size} px; use center"
            )
        return ordered[:VAL5K_PHOTOS]
    count = min(len(ordered), settings.photos or len(ordered))
    return [ordered[index * len(ordered) // count] for index in range(count)]  # evenly spaced


def require_true_colors(settings: Evaluate) -> None:
    if settings.protocol == "prints":
        raise UsageError(
            "evaluate.protocol prints is only for `ct2 score`, because the gate and `ct2 compare` "
            "need the true colors"
        )


def get_fid_stamp(settings: Evaluate) -> str | None:
    info = parse_location(settings.fid_weights).get_info() if settings.fid_weights else None
    return info.stamp if info else None


def load_extractors(settings: Evaluate, metrics: set[str]) -> tuple[Any, Any]:
    """Returns the weights of VGG-16 and of Inception, each if needed, and checks CLIP."""
    if "r_precision" in metrics:
        from ct2.metrics.clip import Clip

        Clip(settings.clip)
    vgg, fid = not metrics.isdisjoint({"lpips", "frechet_vgg"}), "fid" in metrics
    if not (vgg or fid) or settings.protocol == "prints":
        return None, None
    return _load_weights(vgg, fid, settings.fid_weights, get_fid_stamp(settings))


@lru_cache(maxsize=1)
def _load_weights(vgg: bool, fid: bool, path: str | None, stamp: str | None) -> tuple[Any, Any]:
    from ct2.metrics.extractors import load_inception_weights, load_vgg_weights

    inception = load_inception_weights(parse_location(path) if path else None) if fid else None
    return load_vgg_weights() if vgg else None, inception


class Measurements(NamedTuple):
    accumulator: MetricAccumulator
    photo_table: pa.Table  # a row of scores for each photo
    galleries: list[Gallery]
    jpegs: dict[int, dict[str, bytes]]  # the galleries' thumbnails, by photo index and subject
    summary: dict[str, Any]  # the scores, and how they were computed


def measure_photos(
    task: StageTask,
    photos: list[Entry],
    pictures: list[Entry],
    models: dict[str, ModelDirectory],
    metrics: set[str],
    baseline: str = GRAY,
) -> Measurements:
    """Scores `models`, or the finished `pictures`. The galleries rank by the gain over `baseline`."""
    from ct2.metrics.accumulator import MetricAccumulator
    from ct2.metrics.extractors import EXTRACTOR_DESCRIPTIONS
    from ct2.metrics.photo_scores import estimate_differences
    from ct2.metrics.report import select_galleries
    from ct2.stages.evaluate.workers import score_on_cluster

    settings = task.context.recipe.evaluate
    accumulator, jpegs, precisions = MetricAccumulator(), dict[int, dict[str, bytes]](), set()
    tables = score_on_cluster(
        task.context, photos, pictures, models, load_extractors(settings, metrics)
    )
    with track_progress(task.name, len(photos)) as advance:
        for table in tables:
            columns = {subject: table[f"{subject}/jpeg"] for subject in (ORIGINAL, baseline, MODEL)}
            jpegs |= enumerate(pa.table(columns).to_pylist(), len(accumulator.names))
            accumulator.add_table(table)
            precisions.update(table["precision"].to_pylist())
            galleries = select_galleries(accumulator, len(photos), baseline)
            jpegs = {i: jpegs[i] for _, indices in galleries for i in indices if i in jpegs}
            advance(len(table))

    scores, photo_table = accumulator.compute_scores(), accumulator.build_photo_table()
    if CHAMPION in models:
        scores[DIFFERENCE] = estimate_differences(photo_table)
    extractors = EXTRACTOR_DESCRIPTIONS | {"r_precision": settings.clip}
    is_whole = settings.protocol == "prints"
    extent = (
        "whole photos, without true colors" if is_whole else f"a center crop at {settings.size} px"
    )
    summary = {
        "photos": len(photos),
        "protocol": f"{settings.protocol}: {extent}",
        "precision": " and ".join(sorted(precisions)),
        "extractors": {key: text for key, text in extractors.items() if key in scores[MODEL]},
        "scores": scores,
    }
    return Measurements(accumulator, photo_table, galleries, jpegs, summary)


def save_results(
    task: StageTask, run: StageRun, summary: dict[str, Any], photo_table: pa.Table, page: bytes
) -> None:
    """Writes the report and the scores to the workdir, and logs them to MLflow."""
    from ct2.data.tables import write_table
    from ct2.metrics.photo_scores import PHOTO_SCORES_FILE

    task.save_artifact(run, REPORT_FILE, page)
    document = json.dumps({"format_version": 1} | summary, indent=1)
    task.save_artifact(run, "scores.json", document.encode())
    write_table(path := task.directory / PHOTO_SCORES_FILE, photo_table)
    run.log_file(PHOTO_SCORES_FILE, path.read())
    tags = {key: summary[key] for key in ("photos", "protocol", "precision")}
    run.log_settings({}, tags | {f"extractor.{k}": v for k, v in summary["extractors"].items()})
    run.log_metrics({"photos": summary["photos"], **flatten_scores(summary["scores"])})


def publish_evaluation(
    task: StageTask, run: StageRun, measured: Measurements, champion_label: str | None = None
) -> None:
    from ct2.metrics.report import render_report

    summary = measured.summary | {"champion": champion_label}
    page = render_report(summary, measured.accumulator, measured.galleries, measured.jpegs)
    save_results(task, run, measured.summary, measured.photo_table, page)
    print_scores(task, measured.summary)


def print_scores(task: StageTask, summary: dict[str, Any]) -> None:
    from ct2.metrics.report import build_score_table, get_fid_warning

    print_table(*build_score_table(summary))
    if warning := get_fid_warning(summary):
        print_message(f"{task.name}: warning: {warning}")
    report = task.directory / REPORT_FILE
    print_message(f"{task.name}: {summary['photos']:,} photos; the report is {report}")
