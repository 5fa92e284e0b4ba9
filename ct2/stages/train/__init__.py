"""Stage 3: trains on Ray Train, and writes a model directory."""

from importlib.metadata import version
from typing import Any

from ct2.color.prior import ColorPrior
from ct2.console import print_message
from ct2.errors import UsageError
from ct2.execution.checkpoint_paths import INITIAL_MODEL_NAME, get_checkpoint_directory
from ct2.execution.context import StageContext
from ct2.execution.dataset import SPLITS, ShardedDataset
from ct2.execution.records import Record
from ct2.execution.task import StageTask
from ct2.models.directory import SPEC_FILE, ModelDirectory
from ct2.models.spec import ModelSpec
from ct2.networks.config import Decoding
from ct2.storage import Location
from ct2.tracking import flatten_model_spec
from ct2.training.initial_model import build_initial_spec, write_initial_model


def check_train(context: StageContext) -> None:
    from ct2.cluster.placement import check_workers

    settings, captions = context.recipe.train, context.recipe.data.captions
    context.connections.start_ray()
    check_workers("train", settings.workers, settings.gpu)
    if (settings.workers or 1) > settings.batch_size:
        raise UsageError(f"train.batch_size must be at least train.workers, {settings.workers}")
    spec = _build_spec(context, ColorPrior.create_uniform(), _resolve_base_model(context))
    if context.stage.name != "shard":
        captions = context.require_record("shard").settings["data.captions"]
    if spec.architecture.text_encoder and not captions:
        raise UsageError("this model needs captions; name them with --data.captions")
    if captions and not spec.architecture.text_encoder:
        raise UsageError("this model cannot use data.captions; choose an lcoder model.preset")


def run_train(context: StageContext) -> Record:
    shard, stats = upstream = list(map(context.require_record, ("shard", "stats")))
    base, latest = _resolve_base_model(context), context.read_latest_record("train")
    base_digest = _select_base_digest(context, upstream, base.spec) if base else None
    if latest and latest.result == base_digest and not context.is_retraining:
        # train.init is an alias that has since moved to this stage's own result.
        task = StageTask(context, upstream, latest.outputs["init"])
        if task.record:
            return task.reuse_record(task.record)
    task = StageTask(context, upstream, base_digest)
    if task.record:
        return task.reuse_record(task.record)

    directory = _locate_checkpoints(task, base_digest)
    start_location = directory / INITIAL_MODEL_NAME
    context.stop_dry_run(task, checkpoint_directory=directory)
    from ct2.stages.train.driver import train_on_cluster
    from ct2.training.checkpoints import export_checkpoint

    recipe, dataset = context.recipe, ShardedDataset(context.workdir, shard)
    photos = {split: dataset.get_split(split) for split in SPLITS}
    if base and base_digest != base.spec.digest:
        base = ModelDirectory.open(start_location, f"an earlier release of {base.label}")
    prior = ColorPrior.model_validate(stats.outputs["prior"])
    spec = _build_spec(context, prior, base)
    with task.start_run(_build_params(task, spec, base)) as run:
        if base:
            print_message(f"train: fine-tuning {base.label}")
            run.log_settings({}, {"base_model": base.label, "base_model.digest": base_digest})
        dataset.log_splits(run, *SPLITS)
        pretrained = recipe.model.pretrained
        # The decoding keys apply only to the result, because checkpoints do not depend on them.
        start = _build_spec(context, prior, base, excluded_keys=set(Decoding.model_fields))
        initial = write_initial_model(start_location, start, base, pretrained, recipe.train)
        train_on_cluster(context, run, initial, directory, photos)
        provenance = {
            "ct2": version("ct2"),
            "recipe": context.resolved.name,
            # Without paths, because models are shared.
            "settings": {key: value for key, value in task.settings.items() if key != "train.init"},
            "data": {split: shard.outputs[split] for split in SPLITS},
            "init": base_digest,
            "mlflow_run": run.id,
        }
        spec = spec.model_copy(update={"provenance": provenance})
        model = export_checkpoint(directory, initial, spec, task.directory / "model")
        record = task.write_record(run, model.spec.digest, init=base_digest)
    print_message(f"train: the model is in {model.location}")
    return record


def _select_base_digest(context: StageContext, upstream: list[Record], base: ModelSpec) -> str:
    """A training that started from an earlier release of `base` is reused or resumed."""
    for digest in (base.digest, *base.earlier_digests):
        task = StageTask(context, upstream, digest)
        initial_spec = _locate_checkpoints(task, digest) / INITIAL_MODEL_NAME / SPEC_FILE
        if task.record or initial_spec.get_info():
            return digest
    return base.digest


def _locate_checkpoints(task: StageTask, base_digest: str | None) -> Location:
    workdir, version = task.context.workdir, task.context.stage.algorithm_version
    return get_checkpoint_directory(workdir, version, task.settings, task.upstream, base_digest)


def _build_spec(
    context: StageContext,
    prior: ColorPrior,
    base: ModelDirectory | None,
    excluded_keys: set[str] | None = None,
) -> ModelSpec:
    keys = context.recipe.model.model_dump(exclude=excluded_keys, exclude_none=True)
    return build_initial_spec(keys, prior, base.spec if base else None)


def _build_params(task: StageTask, spec: ModelSpec, base: ModelDirectory | None) -> dict[str, Any]:
    """Replaces each unset `model.` key with its value in the preset or in `base`."""
    params = {k: v for k, v in task.settings.items() if v is not None or not k.startswith("model.")}
    return ({} if base else {"model.preset": "fast"}) | params | flatten_model_spec(spec)


def _resolve_base_model(context: StageContext) -> ModelDirectory | None:
    """Returns the model to fine-tune: the champion when re-training, or else `train.init`."""
    recipe = context.recipe
    if context.is_retraining:
        from ct2.tracking.registry import find_version_by_alias

        if champion := find_version_by_alias(context.connections.mlflow, recipe.promote.name):
            return context.resolve_model(f"models:/{champion.name}/{champion.version}")
    return context.resolve_model(recipe.train.init) if recipe.train.init else None
