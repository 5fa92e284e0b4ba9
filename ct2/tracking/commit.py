"""Finds the git commit of ct2's own code. The build hook runs this file, so it imports no package."""

import shutil
import subprocess
from pathlib import Path

COMMIT_FILE = "COMMIT"  # inside the package; only a wheel or an sdist has it
DIRTY_SUFFIX = "-dirty"


def find_commit(package: Path = Path(__file__).parents[1]) -> str | None:
    """Returns the commit's hash, with DIRTY_SUFFIX if `package` has uncommitted changes."""
    if (package / COMMIT_FILE).exists():
        return (package / COMMIT_FILE).read_text().strip()
    # The current directory, or a repository around the virtual environment, is unrelated.
    if not ((package.parent / ".git").exists() and shutil.which("git")):
        return None

    def run_git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "--git-dir=.git", "--work-tree=.", *arguments]
        return subprocess.run(command, cwd=package.parent, capture_output=True, text=True).stdout

    if not run_git("ls-tree", "HEAD", package.name):
        return None
    is_dirty = bool(run_git("status", "--porcelain", "--", package.name))
    return run_git("rev-parse", "HEAD").strip() + DIRTY_SUFFIX * is_dirty
