"""`ct2 colorize` and `ct2 explain`."""

import io
from argparse import SUPPRESS, ArgumentParser, Namespace

from ct2.batch.options import BatchOptions
from ct2.errors import UsageError
from ct2.images.formats import get_format
from ct2.storage import parse_location


def configure_parser(parser: ArgumentParser, command: str) -> None:
    if command == "explain":
        parser.set_defaults(run_command=_run_explain)
        parser.add_argument("photo", metavar="PHOTO")
        parser.add_argument("--caption", required=True, metavar="TEXT")
        parser.add_argument("-o", "--output", required=True, metavar="FILE", help="a new PNG file")
        parser.add_argument("--model", metavar="REF", help="by default starter-captions")
        return
    parser.set_defaults(run_command=_run_colorize)
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="photos, directories or tars")
    parser.add_argument("-o", "--output", required=True, metavar="DEST", help="a file or directory")
    for name, field in BatchOptions.model_fields.items():
        flag = f"--{name.replace('_', '-')}"
        action = "store_true" if field.annotation is bool else "store"
        parser.add_argument(flag, action=action, default=SUPPRESS, help=field.description)


def _run_colorize(arguments: Namespace) -> int:
    from ct2.batch.local import colorize_files
    from ct2.batch.summary import report_outcomes
    from ct2.tracking import download_registered_model

    values = {k: v for k, v in vars(arguments).items() if k in BatchOptions.model_fields}
    options, output = BatchOptions.parse(values), arguments.output
    outcomes = colorize_files(arguments.sources, output, options, download_registered_model)
    return 1 if report_outcomes(outcomes, parse_location(output))["failed"] else 0


def _run_explain(arguments: Namespace) -> None:
    destination, buffer = parse_location(arguments.output), io.BytesIO()
    if destination.get_info() or get_format(destination.name) != "PNG":
        raise UsageError(f"--output {destination} must be the name of a new .png file")

    from ct2.api import Colorizer
    from ct2.batch.permissions import restrict_permissions
    from ct2.console import print_message
    from ct2.models.references import DEFAULT_CAPTION_MODEL

    colorizer = Colorizer.load(arguments.model or DEFAULT_CAPTION_MODEL)
    colorizer.explain(arguments.photo, arguments.caption).save(buffer, "PNG")
    path = destination.create_temporary_path()
    path.touch()
    restrict_permissions(path, [parse_location(arguments.photo)])
    path.write_bytes(buffer.getvalue())
    destination.commit(path)
    print_message(f"wrote {destination}")
