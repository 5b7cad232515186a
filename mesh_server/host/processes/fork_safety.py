"""Notices what an import leaves behind that a forked proc would lose, or share with the others."""

import fcntl
import gc
import os
import random
import stat
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mesh_server.devices import visible
from mesh_server.host.processes import orphans

_THREAD_EXIT_SECONDS = 1.0
_FORK_SAFE_THREADS = ("jemalloc_bg_thd",)  # pyarrow's allocator starts it again in a child.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK")
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_SEEDS = "seeds the random numbers of {}, and each proc starts with a fresh seed"


@contextmanager
def watch() -> Iterator[list[str]]:
    """Give a list of hazards, complete once the block has ended. Each follows "its import"."""
    hazards: list[str] = []
    threads, descriptors, children = _threads(), _descriptors(), _children()
    torch_seed = _torch_seed()
    with _noting_calls(hazards.append), _counting_gpus_without_cuda():
        yield hazards
    gc.collect()  # It closes the files that nothing refers to.
    if visible.is_fixed():
        hazards.append("initializes CUDA, which a forked proc then cannot use")
    if left := _threads_left(threads):
        hazards.append(f"starts a thread ({left[0]}), which a forked proc would not have")
    if _children() - children:
        hazards.append("starts a process, which all the procs would share")
    for target in filter(None, map(_shared_state, _descriptors() - descriptors)):
        hazards.append(f"keeps {target} open, which all the procs would share")
    if torch_seed is not None and _torch_seed() != torch_seed:
        hazards.append(_SEEDS.format("torch"))
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random and getattr(numpy_random.get_bit_generator(), "seed_seq", True) is None:
        hazards.append(_SEEDS.format("NumPy"))


@contextmanager
def _noting_calls(note: Callable[[str], None]) -> Iterator[None]:
    """Note the hazards that leave no trace: a call of `random.seed`, and a look at the rank."""
    environ_class: Any = type(os.environ)
    get_variable, seed = environ_class.__getitem__, random.seed

    def noting_get(environ: object, name: str) -> object:
        if name in _RANK_VARIABLES and not _is_library_importing():
            note(f"reads {name}, which a proc is given only after it has been forked")
        return get_variable(environ, name)

    def noting_seed(*args: Any, **kwargs: Any) -> None:
        note(_SEEDS.format("the random module"))
        seed(*args, **kwargs)

    environ_class.__getitem__, vars(random)["seed"] = noting_get, noting_seed
    try:
        yield
    finally:
        environ_class.__getitem__, vars(random)["seed"] = get_variable, seed


def _is_library_importing() -> bool:
    """Whether the innermost import is of an installed package. Many read the rank for logging."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
    file = next((code.co_filename for code in codes if code.co_name == "<module>"), "")
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


@contextmanager
def _counting_gpus_without_cuda() -> Iterator[None]:
    """Keep `torch.cuda.is_available()`, which many imports call, from initializing CUDA."""
    is_ours = _NVML_CHECK not in os.environ
    os.environ.setdefault(_NVML_CHECK, "1")
    try:
        yield
    finally:
        if is_ours:
            os.environ.pop(_NVML_CHECK, None)


def _threads() -> set[int]:
    return set(map(int, os.listdir("/proc/self/task")))


def _descriptors() -> set[int]:
    listed = list(Path("/proc/self/fd").iterdir())  # The listing's own is closed by now.
    return {int(each.name) for each in listed if each.is_symlink()}


def _children() -> set[int]:
    list(orphans.reap())
    return set(orphans.children_of(os.getpid()))


def _threads_left(before: Set[int]) -> list[str]:
    """Return the names of the new threads that neither end by themselves nor prepare for a fork."""
    if not _new_threads(before):
        return []
    if not (child := os.fork()):  # Pools such as OpenBLAS's stop their threads for a fork.
        os._exit(0)
    os.waitpid(child, 0)
    deadline = time.monotonic() + _THREAD_EXIT_SECONDS
    while (names := _new_threads(before)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return names


def _new_threads(before: Set[int]) -> list[str]:
    python_names = {each.native_id: each.name for each in threading.enumerate()}
    names = []
    for thread in _threads() - before:
        with suppress(FileNotFoundError, ProcessLookupError):
            own_name = Path(f"/proc/self/task/{thread}/comm").read_text().strip()
            names.append(python_names.get(thread, own_name))
    return [name for name in names if name not in _FORK_SAFE_THREADS]


def _shared_state(descriptor: int) -> str:
    """Name an open file, unless procs can share it, as they can a device or a log."""
    mode = os.fstat(descriptor).st_mode
    if stat.S_ISCHR(mode) or fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND:
        return ""
    return "a socket" if stat.S_ISSOCK(mode) else os.readlink(f"/proc/self/fd/{descriptor}")


def _torch_seed() -> int | None:
    torch = sys.modules.get("torch")
    return int(torch.initial_seed()) if torch else None
