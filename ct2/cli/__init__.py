"""The `ct2` command. Only the selected command's code is imported, so `--help` is fast."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from ct2.errors import CT2Error, UsageError, redact_credentials
from ct2.stages import STAGES

# Each command's description and module. The module's `configure_parser` adds its arguments.
_COMMANDS = {
    "colorize": ("colorize photos on this machine", "colorize"),
    "explain": ("draw the attention map of each word of a caption, and the OCCM", "colorize"),
    "run": ("run every unfinished stage, in order", "workflow"),
    **{stage.name: (stage.description, "workflow") for stage in STAGES.values()},
    "retrain": ("if enough photos are new, fine-tune the champion and evaluate it", "workflow"),
    "status": ("show which stages are done, and the champion and the challenger", "workdir"),
    "clean": ("remove the workdir's files that nothing needs", "workdir"),
    "score": ("score finished pictures, or a model, against originals", "workflow"),
    "versions": ("list the registered versions with their scores", "versions"),
    "compare": ("score two models on the same photos, and show their pictures", "compare"),
    "approve": ("make the challenger the champion", "versions"),
    "rollback": ("move the champion alias back to an earlier version", "versions"),
    "export": ("write a model as a directory", "convert"),
    "import": ("convert a checkpoint of the CT² authors to a model directory", "convert"),
}


class _VersionAction(argparse.Action):
    """Like argparse's `version` action, but reads the package metadata only when it is used."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from importlib.metadata import version

        print(f"ct2 {version('ct2')}")
        parser.exit()


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def main(argv: Sequence[str] | None = None) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # cleans up as after Ctrl-C
    try:
        arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
        return arguments.run_command(arguments) or 0
    except SystemExit as request:  # --help or --version
        return int(request.code or 0)
    except KeyboardInterrupt:
        print("\nct2: interrupted; the same command resumes", file=sys.stderr)
        return 130
    except (CT2Error, OSError) as error:
        if os.environ.get("CT2_TRACEBACK"):
            raise
        from ct2.console import sanitize_text

        print(f"ct2: error: {sanitize_text(str(error))}", file=sys.stderr)
        return getattr(error, "exit_status", 1)
    except Exception:
        import traceback

        print(redact_credentials(traceback.format_exc()), file=sys.stderr)  # it may contain a URI
        return 1


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="ct2", description="Colorizes photographs, and trains models for it.")
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="print the version")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    flags: dict[str, Any] = {}
    for name, (text, module) in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=text, description=text[0].upper() + text[1:])
        if argv and argv[0] == name:
            import_module(f"ct2.cli.{module}").configure_parser(subparser, name)
            if subparser.get_default("takes_keys"):
                argv, flags = _split_key_flags(argv, set(subparser._option_string_actions))
    return parser.parse_args(argv, argparse.Namespace(flags=flags))


def _split_key_flags(argv: Sequence[str], options: set[str]) -> tuple[list[str], dict[str, Any]]:
    """Extracts every `--KEY VALUE` outside `options`. The recipe validates them, with suggestions."""
    remaining, flags, words = [], dict[str, Any](), list(argv)
    while words:
        flag, equals, value = (word := words.pop(0)).partition("=")
        if not flag.startswith("--") or flag in options:
            remaining.append(word)
        elif equals:
            flags[flag[2:]] = value
        else:
            flags[flag[2:]] = words.pop(0) if words and not words[0].startswith("--") else True
    return remaining, flags
