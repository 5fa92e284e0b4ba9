"""Selects the model of a batch. By default, no archive gets a model that the gate rejected."""

from ct2.console import print_message
from ct2.errors import CT2Error, UsageError
from ct2.execution.context import StageContext
from ct2.execution.records import Record
from ct2.models.directory import ModelDirectory
from ct2.models.references import DEFAULT_CAPTION_MODEL, DEFAULT_MODEL, check_caption_support

_NAME_KEY = "promote.name"


def select_model(context: StageContext) -> ModelDirectory:
    """Returns `infer.model`, or else the champion, or else the workdir's trained model."""
    settings = context.recipe.infer
    needs_captions = bool(settings.caption or settings.captions)
    if settings.model:
        return context.resolve_model(settings.model, needs_captions)

    from ct2.tracking import registry

    promotion, is_trained = map(context.read_latest_record, ("promote", "train"))
    name = _get_registered_name(context, promotion)
    if champion := registry.find_version_by_alias(context.connections.mlflow, name):
        model = context.resolve_model(f"models:/{name}/{champion.version}")
        if not needs_captions or model.spec.architecture.text_encoder:
            return model
        if is_trained:
            raise UsageError(
                f"the champion, {model.label}, cannot use a caption; set infer.model to a model "
                f"that can, such as {DEFAULT_CAPTION_MODEL}"
            )
    if is_trained:
        model = _open_trained_model(context, name, promotion)
        if needs_captions:
            check_caption_support(model)
        return model
    if needs_captions:
        return context.resolve_model(DEFAULT_CAPTION_MODEL)
    raise CT2Error(
        f"models:/{name} has no champion, and {context.workdir} has no trained model; run "
        f"`ct2 run` first, or set infer.model, for example to {DEFAULT_MODEL}"
    )


def _get_registered_name(context: StageContext, promotion: Record | None) -> str:
    """A flag that was given to `ct2 promote` need not be repeated."""
    if promotion and _NAME_KEY in promotion.flags and _NAME_KEY not in context.resolved.flags:
        return promotion.settings[_NAME_KEY]
    return context.recipe.promote.name


def _open_trained_model(
    context: StageContext, name: str, promotion: Record | None
) -> ModelDirectory:
    """For a registry without a champion. `promote` may have rejected the model, or not have run."""
    from ct2.tracking import registry

    train = context.require_record("train")
    version = registry.find_version_by_digest(context.connections.mlflow, name, train.result)
    if not version and not (promotion and promotion.upstream["train"] == train.result):
        print_message(f"infer: models:/{name} has no champion; the gate has not judged this model")
        return context.open_trained_model(train)
    reference = f"models:/{name}/{version.version}" if version else None
    if context.recipe.infer.source:
        reference = reference or context.open_trained_model(train).label
        raise CT2Error(
            f"models:/{name} has no champion: the trained model was rejected by the gate, or is "
            f"not approved; set infer.model to {DEFAULT_MODEL}, or to {reference} to use it anyway"
        )
    print_message(f"infer: models:/{name} has no champion; previewing on the validation photos")
    return context.resolve_model(reference) if reference else context.open_trained_model(train)
