"""`ct2 compare`."""

from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from pkgutil import resolve_name

from ct2.cli.recipe_arguments import add_key_flags, add_recipe_argument
from ct2.config.load import load_recipe
from ct2.console import reserve_stdout
from ct2.execution.context import StageContext
from ct2.stages import STAGES
from ct2.workflow import open_connections

_COMPARE = STAGES["evaluate"]._replace(
    name="compare", run="ct2.stages.evaluate.compare:run_compare", in_retraining=False
)


def configure_parser(parser: ArgumentParser, command: str) -> None:
    parser.set_defaults(run_command=_run_compare)
    parser.add_argument("a", metavar="A", help="a shipped model, a directory or a models:/ URI")
    parser.add_argument("b", metavar="B", help="another model; differences are B minus A")
    add_recipe_argument(parser, required=False)
    text = "true-color photos; by default the workdir's validation photos"
    parser.add_argument("--originals", metavar="SOURCE", help=text)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_key_flags(parser, "evaluate.", "data.captions", "workdir", "tracking.", "cluster.")


def _run_compare(arguments: Namespace) -> None:
    resolved = load_recipe(arguments.recipe, arguments.flags)
    with reserve_stdout() if arguments.json else nullcontext() as print_json:
        with open_connections("compare", resolved) as connections:
            context = StageContext(resolved, connections, _COMPARE)
            references = [arguments.a, arguments.b]
            summary = resolve_name(_COMPARE.run)(context, references, arguments.originals)
        if print_json:
            print_json(summary)
