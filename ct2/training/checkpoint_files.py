"""Lists the checkpoints in a directory. Imports no torch."""

import re

from ct2.storage import Location

CHECKPOINT_PATTERN = r"step-(\d+)\.safetensors"


def list_checkpoint_steps(directory: Location) -> dict[int, Location]:
    matches = (re.fullmatch(CHECKPOINT_PATTERN, info.path) for info in directory.list_files())
    return {int(match[1]): directory / match[0] for match in matches if match}
