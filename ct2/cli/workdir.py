"""`ct2 status` and `ct2 clean`."""

import contextlib
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from rich.filesize import decimal

from ct2.cli.recipe_arguments import add_key_flags, add_recipe_argument
from ct2.config.load import ResolvedRecipe, load_recipe
from ct2.console import print_message, print_table, reserve_stdout
from ct2.errors import UsageError, require_extra
from ct2.execution.records import read_workdir_info
from ct2.storage import parse_location
from ct2.workflow import get_job_server_address, open_connections
from ct2.workflow.status import ALIASES, WorkflowStatus, get_status


def configure_parser(parser: ArgumentParser, command: str) -> None:
    add_recipe_argument(parser, required=True)
    if command == "status":
        parser.set_defaults(run_command=_run_status)
        parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    else:
        parser.set_defaults(run_command=_run_clean)
        parser.add_argument("--dry-run", action="store_true", help="list the files; remove nothing")
    add_key_flags(parser, "workdir", "tracking.uri", "cluster.address")


def print_dry_run(resolved: ResolvedRecipe) -> int:
    """Returns the exit status, which is 1 if a stage would fail before it starts its work."""
    _print_status(status := get_status(resolved))
    return int(any(stage.state == "error" for stage in status.stages))


def _run_status(arguments: Namespace) -> None:
    resolved = load_recipe(arguments.recipe, arguments.flags)
    if not arguments.json:
        return _print_status(get_status(resolved))
    with reserve_stdout() as print_json:
        print_json(asdict(get_status(resolved)))


def _print_status(status: WorkflowStatus) -> None:
    print_message(f"workdir: {status.workdir}")
    for stage in status.stages:
        step = f" at step {stage.step:,} of {stage.total_steps:,}" if stage.step else ""
        reason = f": {stage.reason}" if stage.reason else ""
        print_message(f"{stage.stage:<10}{stage.state}{step}{reason}")
    if status.registry_error:
        return print_message(f"cannot read the registry: {status.registry_error}")
    for alias in ALIASES:
        version = getattr(status, alias)
        print_message(f"{alias}: {version['uri'] if version else 'none'}")


def _run_clean(arguments: Namespace) -> None:
    resolved, is_dry_run = load_recipe(arguments.recipe, arguments.flags), arguments.dry_run
    if address := get_job_server_address(resolved):
        from ct2.cluster.jobs import submit_jobs

        return submit_jobs(address, resolved, ["clean --dry-run" if is_dry_run else "clean"])
    with require_extra("pipeline"):
        from ct2.workflow.clean import delete_files, find_unused_files

    if not read_workdir_info(workdir := parse_location(resolved.recipe.workdir)):
        raise UsageError(f"{workdir} is not a workdir: it has no workdir.json")
    with contextlib.nullcontext() if is_dry_run else open_connections("clean", resolved):
        files = find_unused_files(resolved)
        if is_dry_run:
            for file in files:
                print_message(str(workdir / file.path))
        else:
            delete_files(workdir, files)
    sizes = {file.kind: list[int]() for file in files}
    for file in files:
        sizes[file.kind].append(file.size)
    if rows := [[kind, f"{len(each):,}", decimal(sum(each))] for kind, each in sizes.items()]:
        print_table(["", "files", "size"], rows)
    verb, total = "would free" if is_dry_run else "freed", sum(file.size for file in files)
    print_message(f"clean: {verb} {decimal(total)} in {len(files):,} files of {workdir}")
