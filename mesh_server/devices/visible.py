"""Finds the GPUs that a process may use, without starting CUDA."""

import ctypes
import itertools
import os
import sys
from pathlib import Path

VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"

_CUDA_ERROR_NOT_INITIALIZED = 3


def visible_gpus() -> list[str]:
    """Return this process's GPUs in CUDA's order, each as `CUDA_VISIBLE_DEVICES` names it."""
    # A container has device files for its own GPUs only, and a cgroup denies access to the others.
    files = Path("/dev").glob("nvidia[0-9]*")
    present = sum(os.access(file, os.R_OK | os.W_OK) for file in files)
    return parse_visible(os.environ.get(VISIBLE_VARIABLE), present)


def may_have_gpus() -> bool:
    """Whether `visible_gpus` could find any. This is quick enough for the start of each proc."""
    return VISIBLE_VARIABLE in os.environ or os.path.exists("/dev/nvidiactl")


def parse_visible(setting: str | None, present: int) -> list[str]:
    """Read `CUDA_VISIBLE_DEVICES` as CUDA does: up to the first entry that names no GPU.

    Args:
        setting: The variable's value, or None if it is not set.
        present: How many device files there are. With none, as under WSL, `setting` is believed.
    """
    if setting is None:
        return [str(number) for number in range(present)]

    def names_a_gpu(entry: str) -> bool:
        if entry.isascii() and entry.isdecimal():
            return not present or int(entry) < present
        return entry.startswith(("GPU-", "MIG-"))

    gpus = list(itertools.takewhile(names_a_gpu, map(str.strip, setting.split(","))))
    return gpus if len(set(gpus)) == len(gpus) else []


def torch_has_started_cuda() -> bool:
    """Whether torch has initialized CUDA in this process."""
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    return bool(is_initialized and is_initialized())


def is_fixed() -> bool:
    """Whether CUDA has read `CUDA_VISIBLE_DEVICES`, so that a change would have no effect.

    Even `torch.cuda.is_available()` makes it do so, which only the driver can tell.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return torch_has_started_cuda()
    status: int = driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
    return status != _CUDA_ERROR_NOT_INITIALIZED
