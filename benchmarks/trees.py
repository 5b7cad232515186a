"""The tree of source files that is synced."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

FILES, AGE_SECONDS = 10_000, 2.5


@contextlib.contextmanager
def aged_tree() -> Iterator[tuple[Path, list[str]]]:
    """Give a folder of `FILES` files of 2 KB that are not freshly written, and their names."""
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "project")
        names = [f"part{n // 1000}/package{n // 50}/module{n}.py" for n in range(FILES)]
        for name in names:
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).write_text(f"# {name}\n".ljust(2048))
        (source / ".gitignore").write_text("*.log\n*.egg-info/\nbuild/\n.venv/\n")
        time.sleep(AGE_SECONDS)
        yield source, names
