"""`ct2 score`: scores finished pictures, or any model, against a set of originals."""

import os
from collections import defaultdict

from ct2.cluster.resources import check_shared_path
from ct2.data import sources
from ct2.data.captioned import attach_first_captions
from ct2.data.entry import Entry, EntryKind
from ct2.errors import CT2Error, UsageError
from ct2.execution.context import StageContext
from ct2.execution.records import Record
from ct2.execution.task import StageTask
from ct2.images.formats import get_format
from ct2.metrics import MODEL
from ct2.stages.evaluate import scoring
from ct2.storage import Location, parse_location


def run_score(
    context: StageContext, originals: str, pictures: str | None, model: str | None
) -> Record:
    settings, source = context.recipe.evaluate, parse_location(originals)
    excluded = (context.workdir, *map(parse_location, filter(None, [pictures])))
    photos = list_photos(source, excluded, context.recipe.data.captions)
    photos = scoring.select_photos(settings, photos)
    models, matches, digest = {}, [], sources.fingerprint_entries(photos)
    if pictures:
        matches = _match_pictures(photos, list_photos(excluded[1], (source,)), excluded[1])
        subject, subject_digest = str(excluded[1]), sources.fingerprint_entries(matches)
    else:
        models[MODEL] = context.resolve_model(model)
        subject, subject_digest = f"model {models[MODEL].spec.digest}", models[MODEL].spec.digest
    task = StageTask(context, [], digest, subject_digest, scoring.get_fid_stamp(settings))
    if task.record:
        scoring.print_scores(task, task.record.outputs)
        return task.reuse_record(task.record)
    metrics: set[str] = set(settings.metrics)
    scoring.load_extractors(settings, metrics)
    with task.start_run() as run:
        context.connections.start_ray()
        check_shared_path("ORIGINALS", photos[0].file)
        if matches:
            check_shared_path("--pictures", matches[0].file)
        run.log_dataset("originals", digest, str(source), len(photos))
        measured = scoring.measure_photos(task, photos, matches, models, metrics)
        measured.summary.update(subject=subject, data=str(source))
        scoring.publish_evaluation(task, run, measured)
        return task.write_record(run, task.fingerprint, **measured.summary)


def list_photos(
    location: Location, excluded: tuple[Location, ...], captions: str | None = None
) -> list[Entry]:
    entries = sources.expand_containers(sources.list_files(location, excluded))
    if captions:
        entries = attach_first_captions(entries, captions)
    for entry in entries:
        if entry.kind is EntryKind.BROKEN:
            raise CT2Error(f"{entry.file}: {entry.cause}")
    photos = [entry for entry in entries if entry.kind is EntryKind.PHOTO]
    if not photos:
        raise UsageError(f"{location} contains no photos")
    return photos


def _match_pictures(originals: list[Entry], pictures: list[Entry], root: Location) -> list[Entry]:
    """Matches by path, then by path without the suffix, then by file name without the suffix."""
    key_functions = (str, _strip_suffixes, lambda name: _strip_suffixes(name).rpartition("/")[2])
    index: dict[tuple[int, str], list[Entry]] = defaultdict(list)
    for picture in pictures:
        for level, get_key in enumerate(key_functions):
            index[level, get_key(picture.name)].append(picture)
        if (stem := os.path.splitext(picture.name)[0]) != _strip_suffixes(picture.name):
            index[0, stem].append(picture)  # a.jpg.png is the picture of a.jpg
    matches: dict[Entry, str] = {}
    for name in (original.name for original in originals):
        levels = (index.get((level, get_key(name))) for level, get_key in enumerate(key_functions))
        if not (candidates := next(filter(None, levels), None)):
            raise UsageError(f"{root} has no picture for {name}")
        picture, *others = candidates
        if others:
            raise UsageError(f"{picture.name} and {others[0].name} both match {name}")
        if picture in matches:
            raise UsageError(f"{picture.name} matches both {matches[picture]} and {name}")
        matches[picture] = name
    return list(matches)


def _strip_suffixes(name: str) -> str:
    while get_format(name):
        name = os.path.splitext(name)[0]
    return name
