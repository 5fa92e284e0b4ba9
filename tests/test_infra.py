"""The deployment files: every ct2 command in them, and in the manual, parses with the real CLI."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import grimp
import pytest
import yaml
from packaging.requirements import Requirement
from support import ROOT

from ct2 import cli
from ct2.config.load import load_recipe
from ct2.errors import UsageError

MANIFEST_PATHS = sorted([*ROOT.glob("jobs/*.yaml"), *ROOT.glob("infra/**/*.yaml")])


def iter_mappings(node):
    if isinstance(node, dict):
        yield node
    for child in (
        node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    ):
        yield from iter_mappings(child)


def iter_manifest_commands():
    for path in MANIFEST_PATHS:
        for node in iter_mappings(list(yaml.safe_load_all(path.read_text()))):
            command = node.get("entrypoint") or node.get("command") or []
            argv = shlex.split(command) if isinstance(command, str) else command
            if argv:
                yield [*argv, *node.get("args", [])]


def iter_manual_commands():
    for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("pipelines/*.yaml")):
        text = re.sub(r"\\\n#?", " ", path.read_text())
        if path.suffix == ".md":
            text = "".join(text.split("```")[1::2])  # the code blocks
        for line in re.findall(r"^(?:#   |ray job submit .*? -- )?(ct2 [a-z]+ .*)", text, re.M):
            yield shlex.split(line, comments=True)


def parse_command(argv):
    """Parses `argv` with the program's own parser, and returns the subcommand that it selects."""
    import mlflow.cli
    import ray.scripts.scripts

    if argv[0] == "ct2":
        arguments = cli.parse_arguments(argv[1:])
        if hasattr(arguments, "recipe"):
            if (arguments.recipe or "").endswith(".yaml"):  # a placeholder for the user's file
                arguments.recipe = None
            load_recipe(arguments.recipe, arguments.flags)
        return arguments.command
    program = {"ray": ray.scripts.scripts.cli, "mlflow": mlflow.cli.cli}[argv[0]]
    return program.commands[argv[1]].make_context(argv[1], argv[2:]).command.name


def test_every_documented_command_parses_and_an_unknown_flag_does_not():
    commands = [*iter_manifest_commands(), *iter_manual_commands()]
    other_programs = {"pg_isready", "python", "server"}  # from other images
    assert {argv[0] for argv in commands} == {"ct2", "ray", "mlflow", *other_programs}
    for argv in commands:
        if argv[0] not in other_programs:
            assert parse_command(argv) == argv[1]
            with pytest.raises(Exception, match="no-such-flag"):
                parse_command([*argv, "--no-such-flag=1"])


def test_no_password_has_a_default_and_no_port_is_public():
    for path in MANIFEST_PATHS:
        for node in iter_mappings(list(yaml.safe_load_all(path.read_text()))):
            for key, value in [*node.items(), (node.get("name", ""), node.get("value"))]:
                if re.search("PASSWORD|SECRET|TOKEN", key) and value:
                    assert re.fullmatch(r"\$\{\w+:\?.*\}", value), path
            assert all(
                isinstance(p, dict) or p.startswith("127.0.0.1:") for p in node.get("ports", [])
            )
            assert {node.get("type"), node.get("serviceType")}.isdisjoint(
                {"NodePort", "LoadBalancer"}
            )


def load_manifests(path):
    return list(yaml.safe_load_all((ROOT / path).read_text()))


def test_the_image_and_the_cluster_manifest_have_one_supported_ray_version():
    version = load_manifests("infra/kubernetes/raycluster.yaml")[0]["spec"]["rayVersion"]
    assert f"ARG RAY_VERSION={version}\n" in (ROOT / "infra/Dockerfile").read_text()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, project["optional-dependencies"]["pipeline"])
    [specifier] = [each.specifier for each in requirements if each.name == "ray"]
    assert version in specifier


def test_the_rayjob_gets_its_bucket_from_the_environment_of_the_submitter():
    spec = load_manifests("jobs/rayjob.yaml")[0]["spec"]
    [container] = spec["submitterPodTemplate"]["spec"]["containers"]

    def expand_entrypoint(env):  # like KubeRay, which pastes it into a shell command
        script = f"printf '%s\\n' {spec['entrypoint']}"
        argv = subprocess.check_output(["/bin/sh", "-c", script], env=env, text=True).splitlines()
        arguments = cli.parse_arguments(argv[1:])
        return load_recipe(arguments.recipe, arguments.flags).recipe

    recipe = expand_entrypoint({variable["name"]: "archive" for variable in container["env"]})
    assert (recipe.workdir, recipe.train.gpu) == ("s3://archive/runs/main", True)
    with pytest.raises(UsageError, match="the bucket name is empty"):
        expand_entrypoint({})


def test_the_network_policy_admits_the_operator_of_helm_and_of_kustomize():
    policy = load_manifests("infra/kubernetes/namespace.yaml")[1]
    [expression] = policy["spec"]["ingress"][1]["from"][0]["podSelector"]["matchExpressions"]
    assert set(expression["values"]) == {"kuberay", "kuberay-operator"}


def test_compose_builds_the_image_once_and_keeps_the_object_store_in_memory():
    services = load_manifests("infra/compose.yaml")[0]["services"]
    assert sum("build" in service for service in services.values()) == 1
    for name in ("head", "worker"):  # Ray uses 95% of /dev/shm, but at least 10 GB
        assert 0.95 * (int(services[name]["shm_size"].removesuffix("gb")) << 30) > 10**10


def test_the_image_finds_the_driver_that_gke_mounts():
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in (ROOT / "infra/Dockerfile").read_text()


def test_every_file_names_the_same_python_version():
    version = (ROOT / ".python-version").read_text().strip()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert project["project"]["requires-python"] == f">={version}"
    assert project["tool"]["mypy"]["python_version"] == version
    assert project["tool"]["ruff"]["target-version"] == f"py{version.replace('.', '')}"
    assert f"FROM python:{version}-slim" in (ROOT / "infra/Dockerfile").read_text()


def test_every_imported_package_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    requirements = [*project["dependencies"], *extras["pipeline"], *extras["schedule"]]
    declared = {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}
    graph = grimp.build_graph("ct2", include_external_packages=True, cache_dir=None)
    imported = {module.partition(".")[0] for module in graph.modules}
    distributions = packages_distributions()
    assert "torchvision" in imported
    for module in imported - sys.stdlib_module_names - {"ct2"}:
        assert declared & {name.lower().replace("_", "-") for name in distributions[module]}, module


def test_a_missing_interpreter_gives_a_one_line_install_message(tmp_path):
    (tmp_path / ".python-version").write_text("3.14\n")
    result = subprocess.run(
        [ROOT / "infra/create-venv.sh"],
        cwd=tmp_path, env=os.environ | {"PYTHON": "/none"}, capture_output=True, text=True,
    )  # fmt: skip
    assert result.returncode == 1
    assert re.fullmatch(r"ct2: install Python 3\.14.*\n", result.stderr)
