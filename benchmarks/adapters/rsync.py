"""rsync, from one directory to another, which spares it any connection or login."""

import subprocess
from collections.abc import Callable
from pathlib import Path


def mirror(source: Path, workspace: Path) -> Callable[[], object]:
    """Return a function that syncs with deletions, and with what `.gitignore` excludes left out."""
    command = ["rsync", "--archive", "--delete", "--filter=:- .gitignore", source, workspace]
    return lambda: subprocess.run(command, check=True)
