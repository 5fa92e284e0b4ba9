"""The stage table, lazy imports, and forbidden imports."""

import ast
import re
import subprocess
import sys
from pkgutil import resolve_name

import pytest
from support import ROOT

from ct2.config.recipe import KEYS
from ct2.stages import STAGES

FORBIDDEN_NAME = re.compile(
    r"^ray(\.\w+)*\._(?!_)|\b_(internal|private)\b|(^|\.)(_|cloud)?pickle\b"
)


def list_forbidden_names(source):
    """Searches the imported names and the attribute chains of Python `source`."""
    names = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import():
                names += [alias.name for alias in node.names]
            case ast.ImportFrom():
                names += [f"{node.module}.{alias.name}" for alias in node.names]
            case ast.Attribute():
                names.append(ast.unparse(node))
    return list(filter(FORBIDDEN_NAME.search, names))


@pytest.mark.parametrize("stage", STAGES.values(), ids=list(STAGES))
def test_a_stage_help_lists_only_its_own_and_the_shared_keys(run_cli, stage):
    listed = set(re.findall(r"^  ([a-z][\w.]+)", run_cli(stage.name, "--help"), re.M)) & KEYS.keys()
    sections = {*stage.sections, "workdir", "tracking", "cluster"}
    assert listed == {key for key in KEYS if key.partition(".")[0] in sections}


@pytest.mark.parametrize("stage", STAGES.values(), ids=list(STAGES))
def test_the_functions_of_a_stage_resolve(stage):
    assert all(callable(resolve_name(name)) for name in (stage.run, *stage.checks))


@pytest.mark.parametrize(
    ("code", "packages"),
    [
        ("from ct2.cli import main; assert main(['--help']) == 0", {"pydantic", "numpy"}),
        ("from ct2.config.load import load_recipe; load_recipe('captions', {})", {"torch"}),
    ],
    ids=["help", "recipe"],
)
def test_slow_packages_are_imported_lazily(code, packages):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    modules = set(output.splitlines()[-1].split())
    assert "ct2" in modules
    assert not modules & packages


@pytest.mark.parametrize(
    "source",
    [
        "import ray._raylet",
        "from ray.train import _session",
        "from ray.data._internal import util",
        "ray.data.Dataset._plan",
        "get_module()._private",
        "import pickle",
        "from ray import cloudpickle",
    ],
)
def test_forbidden_names_are_detected(source):
    assert list_forbidden_names(source)


def test_no_module_uses_a_private_ray_name_or_pickle():
    names = {path: list_forbidden_names(path.read_text()) for path in ROOT.glob("ct2/**/*.py")}
    assert names
    assert not {path: matches for path, matches in names.items() if matches}
