"""What a sync needs to know of a git repository. Only git's settings and index need git itself."""

import contextlib
import os
import subprocess
from pathlib import Path

_OTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_INDEX_FILE")
"""Variables that git sets for its hooks, which would override the directory that we ask about."""


def root_of(directory: Path) -> Path | None:
    """Return the top of the working tree that holds `directory`, if there is one."""
    around = [directory, *directory.parents]
    return next((each for each in around if (each / ".git").exists()), None)


def exclude_texts(root: Path) -> list[bytes]:
    """Return the content of a working tree's `info/exclude`, and then of the global ignore file."""
    own = root / ".git"
    if link := _read(own):  # In a linked worktree or a submodule, it is a file.
        own = root / os.fsdecode(link.removeprefix(b"gitdir: ").rstrip(b"\r\n"))
    common = own / os.fsdecode(_read(own / "commondir").rstrip(b"\r\n"))
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    chosen = _git(root, "config", "-z", "--path", "--get", "core.excludesFile")
    personal = root / chosen[0] if chosen else Path(config, "git", "ignore")
    return [_read(common / "info" / "exclude"), _read(personal)]


def tracked_though_ignored(directory: Path) -> tuple[str, ...]:
    """Return the files below `directory` that git tracks, although a pattern matches them."""
    return _git(directory, "ls-files", "-z", "--cached", "--ignored", "--exclude-standard")


def _read(file: Path) -> bytes:
    """Return a file's content. Like git, take one that cannot be read as empty."""
    with contextlib.suppress(OSError):
        return file.read_bytes()
    return b""


def _git(directory: Path, *arguments: str) -> tuple[str, ...]:
    """Return the NUL-ended values that git prints. There are none if it fails or is missing."""
    env = {name: value for name, value in os.environ.items() if name not in _OTHER_REPOSITORY}
    try:
        done = subprocess.run(
            ["git", "-C", directory, *arguments],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
    except (FileNotFoundError, PermissionError):
        return ()
    return tuple(os.fsdecode(done.stdout).split("\0")[:-1])
