"""Notices a bootstrap that changes CUDA's variables when CUDA has already read them."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from mesh_server.devices.visible import torch_has_started_cuda

_READ_AT_START = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_MODULE_LOADING",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
)

_putenv = os.putenv
_late: dict[int, set[str]] = {}  # By thread, since procs in one process bootstrap at once.


def _watching(key: Any, value: Any, /) -> None:
    name, late = os.fsdecode(key), _late.get(threading.get_ident(), set())
    is_change = name in _READ_AT_START and os.fsdecode(value) != os.getenv(name)
    if is_change and torch_has_started_cuda():
        late.add(name)
    _putenv(key, value)


@contextlib.contextmanager
def warn_of_late_cuda_settings() -> Iterator[None]:
    """Warn if the block sets one of those variables once CUDA has started, even within it.

    Comparing before and after would not tell which came first, so `os.putenv` is watched.
    """
    late: set[str] = set()
    _late[threading.get_ident()], os.putenv = late, _watching
    try:
        yield
    finally:
        del _late[threading.get_ident()]
        if not _late:
            os.putenv = _putenv
    if late:
        warnings.warn(
            f"the bootstrap changed {', '.join(sorted(late))} after CUDA had started, which has no "
            "effect; set it first, or pass default_bootstrap_cmd().with_env(...)",
            RuntimeWarning,
            stacklevel=3,
        )
