"""The script's settings that change what torch computes, and how the procs take them on."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple, Self

import torch


class Modes(NamedTuple):
    """What a user's function runs under on the procs, as it would in the script."""

    default_dtype: torch.dtype
    autocast: tuple[tuple[str, torch.dtype], ...]
    """The device types for which it is on, each with its dtype."""

    @classmethod
    def current(cls) -> Self:
        """Return those of the running code."""
        devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        autocast = tuple((device, torch.get_autocast_dtype(device)) for device in devices)
        return cls(torch.get_default_dtype(), autocast)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Apply them within the block."""
        with default_dtype(self.default_dtype), contextlib.ExitStack() as stack:
            for device, dtype in self.autocast:
                stack.enter_context(torch.autocast(device, dtype))
            yield


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Set the process's default dtype within the block, unless it is `dtype` already."""
    before = torch.get_default_dtype()
    if dtype is before:
        yield
        return
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
