"""Loads a recipe from a YAML file and flags, and validates it."""

import difflib
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import ValidationError

from ct2.captions.files import BESIDE
from ct2.config.recipe import KEYS, Recipe, has_role
from ct2.errors import UsageError
from ct2.models.references import is_path
from ct2.settings import Role, describe_validation_error
from ct2.storage import LocalPath, parse_location

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_MAX_BYTES, _MAX_NODES = 1 << 20, 10_000
_NULL_SPELLINGS = ("", "~", "null", "none")


@dataclass(frozen=True)
class ResolvedRecipe:
    """A validated recipe, with the origin of its values."""

    recipe: Recipe
    name: str
    file_values: dict[str, Any]
    flags: dict[str, Any]
    relative_keys: frozenset[str]  # the keys whose path was relative to the current directory


def load_recipe(path: str | None, flags: dict[str, Any]) -> ResolvedRecipe:
    file_values = _normalize_keys(_read_recipe(path) if path else {}, f"{path}: ")
    flags, name = _normalize_keys(flags, "--"), Path(path or "default").stem
    if "workdir" not in file_values | flags:
        file_values["workdir"] = f"runs/{name}"
    is_relative = {}
    for values in (file_values, flags):
        if values.get("train.steps") and values.get("train.epochs"):
            raise UsageError("set train.steps or train.epochs, not both")
        for key, value in values.items():
            values[key] = _make_absolute(key, value) if isinstance(value, str) else value
            is_relative[key] = values[key] != value and not value.startswith(("/", "~", "file:"))
    if flags.get("train.epochs"):
        flags["train.steps"] = None

    nested: dict[str, Any] = {}
    for key, value in (file_values | flags).items():
        section, _, field = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[field] = value
    try:
        recipe = Recipe.model_validate(nested)
    except ValidationError as error:
        raise UsageError(describe_validation_error(error)) from None
    relative_keys = frozenset(key for key in is_relative if is_relative[key])
    return ResolvedRecipe(recipe, name, file_values, flags, relative_keys)


def format_value(value: Any) -> str:
    """Formats a value as it is typed in a flag."""
    if isinstance(value, list):
        return ",".join(value)
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def list_shipped_recipes() -> dict[str, Path]:
    # They are inside the package in a wheel, and next to it in a checkout.
    candidates = _PACKAGE_DIRECTORY / "pipelines", _PACKAGE_DIRECTORY.parent / "pipelines"
    return {p.stem: p for p in sorted(next(filter(Path.is_dir, candidates)).glob("*.yaml"))}


def _make_absolute(key: str, value: str) -> str:
    """Workers have another current directory than the command."""
    if (
        has_role(key, Role.PATH)
        or (has_role(key, Role.MODEL) and is_path(value))
        or (has_role(key, Role.CAPTIONS) and value != BESIDE)
        or (key == "evaluate.clip" and Path(value).expanduser().is_dir())  # or else a hub name
    ) and isinstance(location := parse_location(value), LocalPath):
        return location.path
    return value


def _read_recipe(name: str) -> dict[str, Any]:
    shipped = list_shipped_recipes()
    location = parse_location(name)
    if not location.get_info():
        if name.removesuffix(".yaml") not in shipped:
            raise UsageError(f"no recipe {name!r}: name a YAML file or one of {', '.join(shipped)}")
        location = parse_location(shipped[name.removesuffix(".yaml")])
    data = location.read(0, _MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise UsageError(f"{name} is not a recipe: the limit is 1 MB")
    try:
        # YAML nodes keep every value as text, like a flag, and preserve duplicate keys.
        root = yaml.compose(data, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        position = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or getattr(error, "reason", "nested too deeply")
        raise UsageError(f"{name}{position}: not valid YAML in UTF-8: {problem}") from None
    if root is None:
        raise UsageError(f"{name} is empty")
    _check_expanded_size(name, root)
    values: dict[str, Any] = {}
    _flatten_node(name, root, "", values)
    return values


def _check_expanded_size(name: str, root: yaml.Node) -> None:
    """Counts every use of an alias, so nested or self-referential aliases exceed a limit."""
    nodes, character_count = [root], 0
    for node in nodes:  # grows during the loop
        if isinstance(node, yaml.ScalarNode):
            character_count += len(node.value)
        else:
            nodes += chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        if len(nodes) > _MAX_NODES or character_count > _MAX_BYTES:
            raise UsageError(
                f"{name} is not a recipe: with its YAML aliases expanded, it exceeds the limit of "
                f"{_MAX_NODES:,} values or 1 MB; remove nested or self-referential aliases"
            )


def _list_items(position: str, mapping: yaml.Node) -> list[tuple[str, yaml.Node]]:
    """Returns the keys and values, followed by those from `<<` that the mapping lacks."""
    if not isinstance(mapping, yaml.MappingNode):
        raise UsageError(f"{position}: `<<` must merge `key: value` lines")
    items, bases = [], list[yaml.Node]()
    for key, value in mapping.value:
        if not isinstance(key, yaml.ScalarNode) or not key.value.strip("."):
            raise UsageError(f"{position}: a key must be a plain word")
        if key.value == "<<":
            bases += value.value if isinstance(value, yaml.SequenceNode) else [value]
        else:
            items.append((key.value, value))
    for base in bases:
        keys = {key for key, _ in items}
        items += [item for item in _list_items(position, base) if item[0] not in keys]
    return items


def _flatten_node(name: str, node: yaml.Node, key: str, values: dict[str, Any]) -> None:
    position = f"{name}, line {node.start_mark.line + 1}"
    if isinstance(node, yaml.MappingNode) and "." not in key:
        for field, value in _list_items(position, node):
            _flatten_node(name, value, f"{key}.{field}".lstrip("."), values)
    elif not key:
        raise UsageError(f"{position}: a recipe holds `key: value` lines")
    elif key in values:
        raise UsageError(f"{position}: {key} is given twice")
    elif isinstance(node, yaml.ScalarNode):
        is_section = key in Recipe.model_fields and key not in KEYS
        if not is_section:
            values[key] = node.value
        elif node.value.lower() not in _NULL_SPELLINGS:
            raise UsageError(f"{position}: {key} must hold `key: value` lines, not {node.value!r}")
    elif all(isinstance(item, yaml.ScalarNode) for item in node.value):
        values[key] = [item.value for item in node.value]
    else:
        raise UsageError(f"{position}: {key} must be a value or a list of values")


def _normalize_keys(values: dict[str, Any], origin: str) -> dict[str, Any]:
    normalized = {}
    for spelling, value in values.items():
        key = spelling.replace("-", "_")
        if key not in KEYS:
            candidates = [name for name in KEYS if name.endswith("." + key.lower())]
            candidates = candidates or difflib.get_close_matches(key.lower(), KEYS, 1, 0.5)
            hint = f"did you mean {candidates[0]}?" if candidates else "see `ct2 run --help`"
            raise UsageError(f"{origin}{spelling} is not a key; {hint}")
        if value is True and bool not in (KEYS[key].annotation, *get_args(KEYS[key].annotation)):
            raise UsageError(f"--{spelling} needs a value")
        if isinstance(value, str):
            # An empty flag usually comes from an unset shell variable.
            if origin == "--" and not value.strip():
                raise UsageError(f"--{spelling} is empty; write `none` to clear it")
            value = None if value.strip().lower() in _NULL_SPELLINGS else value
        normalized[key] = value
    return normalized
