"""Notices a bootstrap that changes CUDA's variables when CUDA has already read them."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

_READ_AT_START = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_MODULE_LOADING",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
)


def _cuda_has_started() -> bool:
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    return bool(is_initialized and is_initialized())


@contextlib.contextmanager
def warn_of_late_cuda_settings() -> Iterator[None]:
    """Warn if the block sets one of those variables once CUDA has started, even within it.

    Comparing before and after would not tell which came first, so `os.putenv` is watched.
    """
    late, putenv = set(), os.putenv

    def watching(key: Any, value: Any, /) -> None:
        name = os.fsdecode(key)
        if name in _READ_AT_START and os.fsdecode(value) != os.getenv(name) and _cuda_has_started():
            late.add(name)
        putenv(key, value)

    os.putenv = watching
    try:
        yield
    finally:
        os.putenv = putenv
    if late:
        warnings.warn(
            f"the bootstrap changed {', '.join(sorted(late))} after CUDA had started, which has no "
            "effect; set it first, or pass default_bootstrap_cmd().with_env(...)",
            RuntimeWarning,
            stacklevel=3,
        )
