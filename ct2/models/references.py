"""Resolves a model reference: a shipped model's name, a directory, or a `models:/` URI."""

import os
from collections.abc import Callable
from pathlib import Path

from ct2.errors import UsageError
from ct2.models.directory import SPEC_FILE, ModelDirectory
from ct2.storage import parse_location

SHIPPED_DIRECTORY = Path(__file__).with_name("shipped")
DEFAULT_MODEL, DEFAULT_CAPTION_MODEL = "starter", "starter-captions"
# Downloads the model of a `models:/` URI. It is passed in, because it needs MLflow.
type UriResolver = Callable[[str], ModelDirectory]


def resolve_model(
    reference: str | os.PathLike[str] | None,
    resolve_uri: UriResolver | None = None,
    needs_captions: bool = False,
) -> ModelDirectory:
    """Opens the model. None selects the shipped default that suits `needs_captions`."""
    if reference is None:
        reference = DEFAULT_CAPTION_MODEL if needs_captions else DEFAULT_MODEL
    if isinstance(reference, str) and reference in _list_shipped_models():
        model = ModelDirectory.open(parse_location(SHIPPED_DIRECTORY / reference), reference)
    elif isinstance(reference, str) and reference.startswith("models:/") and resolve_uri:
        model = resolve_uri(reference)
    elif (location := parse_location(reference)).is_directory():
        model = ModelDirectory.open(location)
    else:
        raise UsageError(
            f"no model {os.fspath(reference)!r}: name a model directory, an MLflow URI such as "
            f"models:/ct2@champion, or a shipped model ({', '.join(_list_shipped_models())})"
        )
    if needs_captions:
        check_caption_support(model)
    return model


def is_path(reference: str) -> bool:
    return not reference.startswith("models:/") and reference not in _list_shipped_models()


def check_caption_support(model: ModelDirectory) -> None:
    if not model.spec.architecture.text_encoder:
        raise UsageError(f"{model.label} cannot use a caption, unlike {DEFAULT_CAPTION_MODEL}")


def _list_shipped_models() -> list[str]:
    return sorted(path.parent.name for path in SHIPPED_DIRECTORY.glob(f"*/{SPEC_FILE}"))
