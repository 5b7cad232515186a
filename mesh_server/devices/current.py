"""A proc's own GPU, and how it becomes the current device of the proc's threads.

CUDA keeps a current device for each thread, which is GPU 0 until it is set. Setting it starts CUDA,
so that waits until the user's code has started it.
"""

from __future__ import annotations

import importlib.util
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from mesh_server.devices.visible import torch_has_started_cuda

if TYPE_CHECKING:
    import torch

_index = 0
_cuda_is_starting = threading.Event()
"""Set before `torch.cuda.is_initialized()` is true. Other threads' CUDA calls wait until it is."""
_this_thread = threading.local()


def proc_device() -> torch.device:
    """Return this proc's GPU, or the CPU if it has none. This starts CUDA.

    The GPU becomes the calling thread's current device. If the thread has chosen another one with
    `torch.cuda.set_device`, that one is returned.

    Example:
        model = Model().to(proc_device())
    """
    import torch

    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.init()  # type: ignore[no-untyped-call]
    enter_device()
    return torch.device("cuda", torch.cuda.current_device())


def assign_device(index: int) -> None:
    """Make this process's GPU the visible one at `index`, counted round if there are fewer."""
    global _index
    _index = index


def enter_device() -> None:
    """If CUDA has started, make this process's GPU the calling thread's current device, once."""
    if _index and (_cuda_is_starting.is_set() or torch_has_started_cuda()):
        _set_device()


def when_cuda_starts(callback: Callable[[], object]) -> None:
    """Have the thread on which torch starts CUDA enter the device, and then call `callback`."""

    def on_start() -> None:
        _cuda_is_starting.set()
        _set_device()
        callback()

    def queue(cuda: ModuleType) -> None:
        cuda._lazy_call(on_start)  # noqa: SLF001 (torch's own, which its seeding uses too)

    if cuda := sys.modules.get("torch.cuda"):
        queue(cuda)
    else:
        sys.meta_path.insert(0, _AfterImport("torch.cuda", queue))


def _set_device() -> None:
    if not getattr(_this_thread, "has_device", False):
        _this_thread.has_device, cuda = True, sys.modules["torch.cuda"]
        # Even `set_device(0)` makes a context there, which takes hundreds of megabytes.
        if cuda.current_device() == 0 and (index := _index % cuda.device_count()):
            cuda.set_device(index)


class _AfterImport:
    """An import finder that calls a function with one module, as soon as that has loaded."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name: str | None = name
        self._callback = callback

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        self._name = None  # The other finders do the work.
        spec = importlib.util.find_spec(name)
        loader: Any = spec and spec.loader
        if loader:
            load = loader.exec_module

            def load_and_call(module: ModuleType) -> None:
                del loader.exec_module
                load(module)
                self._callback(module)

            loader.exec_module = load_and_call
        return spec
