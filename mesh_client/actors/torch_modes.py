"""Gives a stream its own grad mode, inference mode and autocast.

Torch keeps them for each thread, and a generator that pauses inside a `with` block would leave them
set for whatever the actor runs next.
"""

import sys
import threading
from collections.abc import Coroutine, Generator
from typing import Any, NamedTuple

_AUTOCAST_DEVICES = "cpu", "cuda"
_this_thread = threading.local()


class _Modes(NamedTuple):
    """The defaults are a new thread's."""

    grad: bool = True
    inference: bool = False
    autocast: tuple[tuple[bool, str], ...] = (False, "bfloat16"), (False, "float16")
    """For each device, whether it is on, and the name of its dtype."""
    autocast_cache: bool = True
    autocast_depth: int = 0


class OwnModes:
    """Within `with`, the modes are as they were when the last such block ended.

    They start as the thread's, which are put back after each block.
    """

    def __init__(self) -> None:
        self._own = self._outer = _current()

    def __enter__(self) -> None:
        self._outer = _current()
        _switch(self._outer, self._own)

    def __exit__(self, *_: object) -> None:
        self._own = _current()
        _switch(self._own, self._outer)


class WithOwnModes(Generator[Any, Any, None]):
    """Awaits a coroutine, whose modes hold only while it runs."""

    def __init__(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self.coroutine = coroutine
        self._modes = OwnModes()

    def __await__(self) -> Generator[Any, Any, None]:
        return self

    def send(self, value: Any, /) -> Any:
        """Run the coroutine until it is suspended."""
        with self._modes:
            return self.coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        """Raise an exception in the coroutine, and run it until it is suspended."""
        with self._modes:
            return self.coroutine.throw(*error)


def _current() -> _Modes:
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "inference_mode"):  # Another thread may be importing it.
        return _Modes()
    torch.autocast_increment_nesting()  # The depth has no getter.
    depth = torch.autocast_decrement_nesting()
    autocast = [
        (torch.is_autocast_enabled(each), str(torch.get_autocast_dtype(each)).partition(".")[2])
        for each in _AUTOCAST_DEVICES
    ]
    return _Modes(
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        tuple(autocast),
        torch.is_autocast_cache_enabled(),
        depth,
    )


def _switch(old: _Modes, new: _Modes) -> None:
    if old == new:
        return
    torch: Any = sys.modules["torch"]
    if old.inference != new.inference:
        _set_inference(torch, new.inference)
    torch.set_grad_enabled(new.grad)
    for device, (is_on, dtype) in zip(_AUTOCAST_DEVICES, new.autocast, strict=True):
        torch.set_autocast_enabled(device, is_on)
        torch.set_autocast_dtype(device, getattr(torch, dtype))
    torch.set_autocast_cache_enabled(new.autocast_cache)
    for _ in range(new.autocast_depth - old.autocast_depth):
        torch.autocast_increment_nesting()
    for _ in range(old.autocast_depth - new.autocast_depth):
        torch.autocast_decrement_nesting()
    if old.autocast_depth:  # The weights that it has cast may change before they are next used.
        torch.clear_autocast_cache()


def _set_inference(torch: Any, is_on: bool) -> None:
    """Torch has no setter, only a guard that undoes itself when dropped. So a thread keeps one."""
    if guard := vars(_this_thread).pop("guard", None):
        guard.__exit__(None, None, None)
    if torch.is_inference_mode_enabled() != is_on:
        _this_thread.guard = torch.inference_mode(is_on)
        _this_thread.guard.__enter__()
