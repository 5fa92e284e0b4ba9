"""Removes the workdir's files that no current record, trained model or registered version needs.

A file is removed only if its path is one that ct2 writes, and no symlink leads to it.
"""

import contextlib
import os
import re
from collections import deque
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from ct2.config.load import ResolvedRecipe
from ct2.errors import CT2Error
from ct2.execution.checkpoint_paths import INITIAL_MODEL_NAME, get_checkpoint_directory
from ct2.execution.dataset import TRAINED_FILE, ShardedDataset
from ct2.execution.records import FINGERPRINT_PATTERN, Record, list_records, read_document
from ct2.models.directory import WEIGHTS_FILE
from ct2.stages import RETRAINING_STAGES
from ct2.stages.stats import list_cached_histograms
from ct2.storage import PARTIAL_SUFFIX, LocalPath, Location, map_concurrently
from ct2.training.checkpoint_files import CHECKPOINT_PATTERN, list_checkpoint_steps
from ct2.workflow.activity import read_activity
from ct2.workflow.dry_run import Outcome, PendingWork, ReadOnlyConnections, probe_stages

_HASH = FINGERPRINT_PATTERN
_SHARDS, _CHECKPOINTS, _STAGING = "old shards", "checkpoints", "staging files"
_OUTPUTS = "superseded outputs"
_SHARD_OUTPUTS = rf"record\.json|(manifest|unused-captions)\.parquet|{re.escape(TRAINED_FILE)}"
_PATTERNS = {
    _SHARDS: rf"shard/{_HASH}/(train|val|val5k)-\d+\.tar",
    _CHECKPOINTS: rf"checkpoints/{_HASH}/({CHECKPOINT_PATTERN}|samples/step-\d+\.jpg|ray/.+"
    r"|start/(model\.json|(model|vgg)\.safetensors))",
    _STAGING: rf"shard/{_HASH}/staging/.+|.+/\.{_HASH}{re.escape(PARTIAL_SUFFIX)}",
    _OUTPUTS: rf"shard/{_HASH}/({_SHARD_OUTPUTS})|stats/counts-v\d+/{_HASH}\.npz"
    rf"|stats/{_HASH}/(record\.json|histograms\.npz|(prior|masks)\.png)"
    rf"|evaluate/{_HASH}/((record|scores)\.json|report\.html|photo-scores\.parquet)",
}


class UnusedFile(NamedTuple):
    path: str  # relative to workdir
    size: int
    kind: str


def find_unused_files(resolved: ResolvedRecipe) -> list[UnusedFile]:
    connections = ReadOnlyConnections(resolved.recipe)
    workdir = connections.workdir
    # The lock does not cover a run on another machine or cluster that shares an S3 workdir.
    if (activity := read_activity(workdir)) and activity.is_running():
        raise CT2Error(f"{workdir} is in use by {activity.describe_process()}")
    # Listed first, so that a file that appears meanwhile is not a candidate.
    candidates = list(_list_candidates(workdir))
    outcomes = probe_stages(resolved, connections, RETRAINING_STAGES)
    records = {stage: list_records(workdir, stage) for stage in RETRAINING_STAGES}
    current = {stage: _list_current_records(workdir, stage, outcomes[stage]) for stage in records}
    needed = {
        *_list_needed_outputs(workdir, records, current),
        *_list_needed_shard_files(workdir, records, current["shard"], outcomes["shard"]),
    }
    finished = dict(_list_finished_trainings(workdir, records["train"]))
    for record in current["train"]:  # a change of the decoding keys exports it again
        if directory := finished.get(record.fingerprint):
            steps = list_checkpoint_steps(directory)
            needed |= {directory / INITIAL_MODEL_NAME, *([steps[max(steps)]] if steps else [])}
    finished_names = {directory.name for directory in finished.values()}

    def is_needed(file: UnusedFile) -> bool:
        path = PurePosixPath(file.path)
        is_unfinished = file.kind == _CHECKPOINTS and path.parts[1] not in finished_names
        return is_unfinished or any(workdir / str(p) in needed for p in (path, *path.parents))

    return sorted(file for file in candidates if not is_needed(file))


def delete_files(workdir: Location, files: list[UnusedFile]) -> None:
    # Records first, so that an interruption leaves no record without its outputs.
    for is_record in (True, False):
        paths = (file.path for file in files if file.path.endswith("/record.json") == is_record)
        deque(map_concurrently(workdir, lambda path: (workdir / path).delete(), paths), maxlen=0)
    if isinstance(workdir, LocalPath):
        directories = {p for file in files for p in PurePosixPath(file.path).parents[:-2]}
        for directory in sorted(directories, reverse=True):
            with contextlib.suppress(OSError):  # it is not empty
                os.rmdir((workdir / str(directory)).path)


def _list_candidates(workdir: Location) -> Iterator[UnusedFile]:
    resolved_workdir = workdir.resolve()
    for directory in ("shard", "stats", "evaluate", "checkpoints"):
        for info in (workdir / directory).list_files():
            path = f"{directory}/{info.path}"
            kind = next((k for k, regex in _PATTERNS.items() if re.fullmatch(regex, path)), None)
            if kind and info.size >= 0 and (workdir / path).resolve() == resolved_workdir / path:
                yield UnusedFile(path, info.size, kind)


def _list_current_records(workdir: Location, stage: str, outcome: Outcome) -> list[Record]:
    """Returns the stage's latest record, and the one that `ct2 run` would use for the recipe."""
    latest = read_document(workdir / stage / "latest.json", Record)
    task = outcome.task if isinstance(outcome, PendingWork) else None
    candidates = latest, task.record if task else outcome
    return [record for record in candidates if isinstance(record, Record)]


def _list_needed_outputs(
    workdir: Location, records: dict[str, list[Record]], current: dict[str, list[Record]]
) -> Iterator[Location]:
    """A promote record stands for a registered version, so no registry has to be reachable."""
    used = {pair for r in records["train"] + records["promote"] for pair in r.upstream.items()}
    for stage in ("stats", "evaluate"):
        for record in current[stage] + [r for r in records[stage] if (stage, r.result) in used]:
            yield record.get_directory(workdir)


def _list_needed_shard_files(
    workdir: Location, records: dict[str, list[Record]], current: list[Record], outcome: Outcome
) -> Iterator[Location]:
    if not current:  # latest.json was deleted, and the shards have not been rebuilt yet
        yield workdir / "shard"
    if isinstance(outcome, PendingWork) and outcome.task:  # an interrupted task resumes from it
        yield outcome.task.directory
    for record in {record.fingerprint: record for record in current}.values():
        yield from (workdir / shard for shard in record.outputs["shards"])
        yield from list_cached_histograms(ShardedDataset(workdir, record))
        yield record.get_directory(workdir) / TRAINED_FILE
    # These manifests name the photos that must stay out of validation.
    trained = {record.upstream["shard"] for record in records["train"]}
    for record in current + [r for r in records["shard"] if r.result in trained]:
        for name in ("record.json", "manifest.parquet", "unused-captions.parquet"):
            yield record.get_directory(workdir) / name


def _list_finished_trainings(
    workdir: Location, records: list[Record]
) -> Iterator[tuple[str, Location]]:
    """Yields the fingerprint and the checkpoint directory of each training whose model exists."""
    for record in records:
        if (record.get_directory(workdir) / "model" / WEIGHTS_FILE).get_info():
            inputs = record.settings, record.upstream, record.outputs["init"]
            directory = get_checkpoint_directory(workdir, record.algorithm_version, *inputs)
            yield record.fingerprint, directory
