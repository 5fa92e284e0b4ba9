"""`ct2 run`, `ct2 retrain`, `ct2 score`, and the command of each stage."""

from argparse import ArgumentParser, Namespace
from pkgutil import resolve_name

from ct2.cli.recipe_arguments import add_key_flags, add_recipe_argument
from ct2.config.load import load_recipe
from ct2.config.recipe import KEYS
from ct2.execution.context import StageContext
from ct2.stages import RETRAINING_STAGES, STAGES
from ct2.workflow import open_connections, run_workflow

_SCORE = STAGES["evaluate"]._replace(
    name="score", run="ct2.stages.evaluate.score:run_score", in_retraining=False
)


def configure_parser(parser: ArgumentParser, command: str) -> None:
    if command == "score":
        parser.set_defaults(run_command=_run_score, recipe=None)
        parser.add_argument("originals", metavar="ORIGINALS", help="the true-color photos")
        group = parser.add_mutually_exclusive_group(required=True)
        group.add_argument("--pictures", metavar="DIRECTORY", help="results with the same names")
        group.add_argument("--model", metavar="REF", help=KEYS["infer.model"].description)
        prefixes = ["evaluate.", "data.captions"]
    else:
        parser.set_defaults(run_command=_run_stages, stage=None, dry_run=False)
        add_recipe_argument(parser, required=command != "infer")
        names = {"run": list(STAGES), "retrain": RETRAINING_STAGES}.get(command, [command])
        prefixes = [f"{section}." for name in names for section in STAGES[name].sections]
    if command == "run":
        text = "show what each stage would do, and change nothing"
        parser.add_argument("--dry-run", action="store_true", help=text)
    if command == "retrain":
        prefixes.append("retrain.")
        parser.add_argument("--stage", choices=RETRAINING_STAGES, help="run only this stage")
    add_key_flags(parser, *prefixes, "workdir", "tracking.", "cluster.")


def _run_stages(arguments: Namespace) -> int:
    resolved = load_recipe(arguments.recipe, arguments.flags)
    if arguments.dry_run:
        from ct2.cli.workdir import print_dry_run

        return print_dry_run(resolved)
    run_workflow(arguments.command, resolved, arguments.stage)
    return 0


def _run_score(arguments: Namespace) -> None:
    resolved = load_recipe(None, arguments.flags)
    with open_connections("score", resolved) as connections:
        context = StageContext(resolved, connections, _SCORE)
        resolve_name(_SCORE.run)(context, arguments.originals, arguments.pictures, arguments.model)
