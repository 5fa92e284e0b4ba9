"""A row of the stage table."""

from typing import NamedTuple


class StageSpec(NamedTuple):
    """Functions are named as `module:function`, so that `ct2 --help` imports no stage."""

    name: str
    description: str
    sections: tuple[str, ...]  # the recipe sections that determine its output
    run: str  # takes a StageContext, and returns the Record
    checks: tuple[str, ...] = ()  # run before any stage of the command starts its work
    in_retraining: bool = True
    algorithm_version: int = 1  # increment it when the same inputs give another output
