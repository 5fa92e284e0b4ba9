"""Moves the `champion` and `challenger` aliases, and records each change."""

import json
import socket
from datetime import UTC, datetime
from typing import Any

from mlflow import MlflowClient

from ct2.errors import CT2Error, UsageError, check_format_version
from ct2.tracking.client import find_entity
from ct2.tracking.registry import CHALLENGER, CHAMPION, get_aliases, list_versions
from ct2.tracking.runs import get_user_name

BASELINE_TAG = "gate.champion"  # the version that the gate compared a version with
_STACK_TAG = "ct2.champions"  # the champions that a rollback returns through, oldest first
# Each change has its own tag on the registered model, so concurrent changes overwrite nothing.
_HISTORY_PREFIX = "ct2.history."
_HISTORY_FORMAT_VERSION = 1


def set_champion(client: MlflowClient, name: str, version: str, action: str, reason: str) -> None:
    """Also removes the challenger, because the gate compared it with the previous champion."""
    stack = _get_champion_stack(client, name)
    _set_champion_stack(client, name, stack + [version] * (stack[-1:] != [version]), action, reason)
    if CHALLENGER in get_aliases(client, name):
        client.delete_registered_model_alias(name, CHALLENGER)


def approve_challenger(client: MlflowClient, name: str, expected: str | None, reason: str) -> None:
    """`expected` is the version that was reviewed; a later run may have replaced it since."""
    aliases = get_aliases(client, name)
    champion, challenger = aliases.get(CHAMPION, ""), aliases.get(CHALLENGER)
    if not challenger:
        raise CT2Error(f"{name} has no challenger; promote.approval manual creates one")
    if expected and expected != challenger:
        raise CT2Error(f"the challenger of {name} is version {challenger}, not {expected}")
    baseline = client.get_model_version(name, challenger).tags.get(BASELINE_TAG, champion)
    if champion and champion not in (baseline, challenger):
        raise CT2Error(
            f"the gate has not compared version {challenger} with the current champion, version "
            f"{champion}; use `ct2 compare`, and then `ct2 rollback --to {challenger}`"
        )
    set_champion(client, name, challenger, "approve", reason)


def roll_back_champion(client: MlflowClient, name: str, version: str | None, reason: str) -> None:
    """Moves the alias to `version`, or to the previous champion."""
    numbers = [str(each.version) for each in list_versions(client, name)]
    if not numbers:
        raise CT2Error(f"{name} has no versions")
    stack = [number for number in _get_champion_stack(client, name) if number in numbers]
    if version and version not in numbers:
        raise UsageError(f"{name} has no version {version}; `ct2 versions` lists them")
    if not version and len(stack) < 2:
        raise CT2Error(f"{name} had no champion before this one; name a version with --to")
    version = version or stack[-2]
    earlier = stack[: stack.index(version)] if version in stack else stack
    _set_champion_stack(client, name, [*earlier, version], "rollback", reason)
    remove_challenger(client, name, version)


def remove_challenger(client: MlflowClient, name: str, version: str) -> None:
    """Removes the alias if `version` has it."""
    if get_aliases(client, name).get(CHALLENGER) == version:
        client.delete_registered_model_alias(name, CHALLENGER)


def move_alias(
    client: MlflowClient, name: str, alias: str, version: str, action: str, reason: str
) -> None:
    if (previous := get_aliases(client, name).get(alias)) == version:
        return
    now = datetime.now(UTC)
    change = {
        "format_version": _HISTORY_FORMAT_VERSION,
        "time": now.isoformat(timespec="seconds"),
        "user": f"{get_user_name()}@{socket.gethostname()}",
        "action": action,
        "alias": alias,
        "from": int(previous) if previous else None,
        "to": int(version),
        "reason": reason,
    }
    client.set_registered_model_alias(name, alias, version)
    key = f"{_HISTORY_PREFIX}{now:%Y%m%dT%H%M%S.%f}"
    client.set_registered_model_tag(name, key, json.dumps(change))


def list_alias_changes(client: MlflowClient, name: str) -> list[dict[str, Any]]:
    """Returns the history, oldest first."""
    model = find_entity(lambda: client.get_registered_model(name))
    tags = sorted(model.tags.items()) if model else []
    changes = [json.loads(value) for key, value in tags if key.startswith(_HISTORY_PREFIX)]
    for change in changes:
        version = change.pop("format_version")
        check_format_version(version, _HISTORY_FORMAT_VERSION, f"the history of {name}")
    return changes


def _get_champion_stack(client: MlflowClient, name: str) -> list[str]:
    model = client.get_registered_model(name)
    stack = json.loads(model.tags.get(_STACK_TAG, "[]"))
    current = model.aliases.get(CHAMPION)  # it may have been moved in MLflow's own UI
    return stack if not current or stack[-1:] == [str(current)] else [*stack, str(current)]


def _set_champion_stack(
    client: MlflowClient, name: str, stack: list[str], action: str, reason: str
) -> None:
    move_alias(client, name, CHAMPION, stack[-1], action, reason)
    client.set_registered_model_tag(name, _STACK_TAG, json.dumps(stack[-200:]))
