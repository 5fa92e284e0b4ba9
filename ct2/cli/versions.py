"""`ct2 versions`, `ct2 approve` and `ct2 rollback`."""

import math
from argparse import ArgumentParser, Namespace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from ct2.cli.recipe_arguments import add_key_flags, add_recipe_argument
from ct2.config.load import load_recipe
from ct2.console import print_message, print_table, reserve_stdout
from ct2.errors import CT2Error, UsageError, require_extra
from ct2.execution.connections import Connections

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion

_METRICS = ("fid", "frechet_vgg", "lpips", "psnr", "ssim", "colorfulness")
_MAX_REASON_LENGTH = 400  # a tag of an older MLflow server holds 5,000 characters, after escaping


def configure_parser(parser: ArgumentParser, command: str) -> None:
    parser.set_defaults(run_command=_run_command)
    add_recipe_argument(parser, required=False)
    if command == "versions":
        parser.add_argument("--json", action="store_true", help="print one JSON object")
    else:
        flag, text = {
            "rollback": ("--to", "default: the last champion"),
            "approve": ("--version", "fail unless the challenger is this version"),
        }[command]
        parser.add_argument(flag, type=int, dest="target", metavar="VERSION", help=text)
        parser.add_argument("--reason", default="", metavar="TEXT", help="a note for the history")
    add_key_flags(parser, "promote.name", "workdir", "tracking.uri")


def _run_command(arguments: Namespace) -> None:
    recipe = load_recipe(arguments.recipe, arguments.flags).recipe
    connections, name = Connections(recipe), recipe.promote.name
    with require_extra("pipeline"):
        from ct2.tracking.client import translate_errors

    if not connections.has_registry():
        raise CT2Error(f"{recipe.workdir} has no registry; set RECIPE, --workdir or --tracking.uri")
    with translate_errors():
        if arguments.command != "versions":
            return _move_champion(connections.mlflow, name, arguments)
        document = _describe_registry(connections.mlflow, name)
    if arguments.json:
        with reserve_stdout() as print_json:
            return print_json(document)
    if not document["versions"]:
        return print_message(f"{name} has no versions")
    _print_versions(document["versions"])
    _print_history(document["history"])


def _move_champion(client: MlflowClient, name: str, arguments: Namespace) -> None:
    from ct2.tracking.aliases import approve_challenger, roll_back_champion
    from ct2.tracking.registry import CHAMPION, get_aliases

    if len(arguments.reason) > _MAX_REASON_LENGTH:
        raise UsageError(f"--reason must have at most {_MAX_REASON_LENGTH} characters")
    target = None if arguments.target is None else str(arguments.target)
    move_alias = approve_challenger if arguments.command == "approve" else roll_back_champion
    old = get_aliases(client, name).get(CHAMPION)
    move_alias(client, name, target, arguments.reason)
    if (new := get_aliases(client, name)[CHAMPION]) == old:
        return print_message(f"version {new} is already the champion")
    print_message(f"models:/{name}@champion is version {new}{f', after {old}' if old else ''}")


def _describe_registry(client: MlflowClient, name: str) -> dict[str, Any]:
    from ct2.tracking.aliases import list_alias_changes
    from ct2.tracking.registry import get_aliases, list_versions

    versions, aliases = list_versions(client, name), get_aliases(client, name)
    return {
        "name": name,
        "versions": [_describe_version(version, aliases) for version in versions],
        "history": list_alias_changes(client, name),
    }


def _describe_version(version: ModelVersion, aliases: dict[str, str]) -> dict[str, Any]:
    created = datetime.fromtimestamp(version.creation_timestamp / 1000, UTC)
    scores = {m: float(version.tags.get(f"score.{m}", "nan")) for m in _METRICS}
    return {
        "version": int(version.version),
        "aliases": sorted(alias for alias in aliases if aliases[alias] == str(version.version)),
        "time": created.isoformat(timespec="seconds"),
        "run_id": version.run_id,
        "description": version.description,
        "scores": {metric: value for metric, value in scores.items() if math.isfinite(value)},
        "tags": version.tags,
    }


def _print_versions(versions: list[dict[str, Any]]) -> None:
    metrics = [m for m in _METRICS if any(m in version["scores"] for version in versions)]
    rows = [
        [
            " ".join([str(version["version"]), *version["aliases"]]),
            _format_time(version["time"]),
            *(tags.get(key, "") for key in ("recipe", "data.train.photos")),
            *(f"{scores[metric]:.4g}" if metric in scores else "" for metric in metrics),
            tags.get("score.protocol", "").rpartition(", ")[2],
            ": ".join(filter(None, (tags.get(key) for key in ("gate", "gate.reason")))),
        ]
        for version in versions
        for tags, scores in [(version["tags"], version["scores"])]
    ]
    print_table(["version", "registered", "recipe", "photos", *metrics, "scored on", "gate"], rows)


def _print_history(changes: list[dict[str, Any]]) -> None:
    if changes:
        keys = ["user", "action", "alias", "from", "to", "reason"]
        rows = [[_format_time(each["time"]), *(each[k] or "" for k in keys)] for each in changes]
        print_message("")
        print_table(["changed", *keys], rows)


def _format_time(timestamp: str) -> str:
    return f"{datetime.fromisoformat(timestamp).astimezone():%Y-%m-%d %H:%M}"
