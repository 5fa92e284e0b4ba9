"""The arguments of the commands that take a recipe."""

from argparse import ArgumentParser, RawDescriptionHelpFormatter

from ct2.config.load import format_value
from ct2.config.recipe import KEYS


def add_recipe_argument(parser: ArgumentParser, required: bool) -> None:
    text = "a YAML file, or a shipped recipe such as quickstart"
    parser.add_argument("recipe", metavar="RECIPE", nargs=None if required else "?", help=text)


def add_key_flags(parser: ArgumentParser, *prefixes: str) -> None:
    """Accepts every key as a flag. The help lists the keys that start with one of `prefixes`."""
    keys = dict.fromkeys(key for prefix in prefixes for key in KEYS if key.startswith(prefix))
    lines = (f"  {k:<28}{KEYS[k].description} [{format_value(KEYS[k].default)}]" for k in keys)
    parser.epilog = "\n".join(["keys, each in the recipe or as --KEY VALUE:", *lines])
    parser.formatter_class = RawDescriptionHelpFormatter
    parser.set_defaults(takes_keys=True)
