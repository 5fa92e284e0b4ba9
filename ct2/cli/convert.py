"""`ct2 export` and `ct2 import`, which both write a new model directory."""

from argparse import ArgumentParser, Namespace

from ct2.console import print_message
from ct2.errors import UsageError
from ct2.models.directory import SPEC_FILE, WEIGHTS_FILE
from ct2.models.references import resolve_model
from ct2.storage import parse_location
from ct2.tracking import download_registered_model


def configure_parser(parser: ArgumentParser, command: str) -> None:
    parser.set_defaults(run_command=_convert_model, small=False)
    parser.add_argument("-o", "--output", required=True, metavar="DIRECTORY")
    if command == "export":
        parser.add_argument("model", metavar="REF", help="a shipped model, a directory or a URI")
        parser.add_argument("--small", action="store_true", help="float16, without frozen encoders")
    else:
        parser.add_argument("checkpoint", metavar="CHECKPOINT", help="their checkpoint.pth")
        parser.add_argument("--priors", required=True, help="their repository, or its .npy priors")


def _convert_model(arguments: Namespace) -> None:
    output = parse_location(arguments.output)
    if any(path.get_info() for path in (output, output / SPEC_FILE, output / WEIGHTS_FILE)):
        raise UsageError(f"{output} already holds a model, or is a file; choose another directory")

    from ct2.models.authors import read_authors_checkpoint
    from ct2.models.weights import load_network, save_model

    if arguments.command == "export":
        model = resolve_model(arguments.model, download_registered_model)
        network, spec = load_network(model), model.spec
    else:
        paths = map(parse_location, (arguments.checkpoint, arguments.priors))
        network, spec = read_authors_checkpoint(*paths)
    print_message(f"wrote {save_model(network, spec, output, arguments.small).location}")
