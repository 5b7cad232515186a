"""Sizes the thread pools of libraries that were loaded before the size was known."""

import ctypes
import os
import sys
from collections.abc import Callable
from pathlib import Path

_OPENBLAS_SETTERS = [
    f"{prefix}openblas_set_num_threads{suffix}"
    for prefix in ("", "scipy_")
    for suffix in ("", "64_")
]

_blas_setters: list[Callable[[int], object]] = []


def find_blas() -> None:
    """Note the copies of OpenBLAS that are loaded, once for all the procs of a template."""
    lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    for path in {line.split(maxsplit=5)[-1] for line in lines if "openblas" in line}:
        if "openblas" in os.path.basename(path) and os.path.exists(path):
            library = ctypes.CDLL(path)
            _blas_setters.extend(
                getattr(library, name) for name in _OPENBLAS_SETTERS if hasattr(library, name)
            )


def resize_pools(count: int) -> None:
    """Apply `OMP_NUM_THREADS=count` to loaded libraries, unless their own variable is set."""
    if "torch" in sys.modules and "MKL_NUM_THREADS" not in os.environ:
        sys.modules["torch"].set_num_threads(count)
    if "OPENBLAS_NUM_THREADS" not in os.environ:
        for setter in _blas_setters:
            setter(count)
