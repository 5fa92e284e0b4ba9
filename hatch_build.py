"""Hatch's build hook, which records the git commit in a wheel or an sdist."""

import os
import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CommitHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """CT2_COMMIT gives the commit to a build that has no `.git`, such as Docker's."""
        module = runpy.run_path(f"{self.root}/ct2/tracking/commit.py")
        commit = module["find_commit"]() or os.environ.get("CT2_COMMIT")
        if commit and version != "editable":
            self.temporary_directory = tempfile.TemporaryDirectory()  # must outlive the build
            (path := Path(self.temporary_directory.name, "commit")).write_text(commit)
            build_data["force_include"][str(path)] = f"ct2/{module['COMMIT_FILE']}"
