"""Keeps torch from moving or freeing a storage's memory while its address is in use.

Torch moves memory when it resizes a storage, and when it puts one in shared memory. It refuses to
resize a storage whose `resizable` flag is off. Python can turn that flag off only for good, and
only on a CPU, by `numpy()`, so this module sets the flag itself, in torch's `StorageImpl`.

Nothing here takes a lock, since a finalizer may start a transfer in the middle of any call.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import weakref
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import UntypedStorage

# `share_memory_()` and `torch.multiprocessing` move a storage by one of these, resizable or not.
_MOVING_METHODS = ("_share_fd_cpu_", "_share_filename_cpu_")
_STORAGE_IMPL_BYTES = 80  # No release's `StorageImpl` is shorter.


class Pin:
    """Holds one storage in place for as long as it has any holder."""

    def __init__(self, storage: UntypedStorage) -> None:
        self._holders: set[object] = set()
        self._resizable = ctypes.c_bool.from_address(_impl_of(storage) + _resizable_offset())
        self._must_restore = False
        for name in _MOVING_METHODS:
            setattr(storage, name, functools.partial(self._move, weakref.ref(storage), name))

    def add(self, holder: object, *, stays_fixed: bool = False) -> None:
        """Add a holder, who must keep the storage alive. `stays_fixed` ends resizing for good."""
        self._holders.add(holder)
        self._fix()
        if stays_fixed:
            self._must_restore = False

    def discard(self, holder: object) -> None:
        """Remove a holder. After the last, the storage is as it was before the first."""
        self._holders.discard(holder)
        if self._must_restore and not self._holders:
            self._must_restore, self._resizable.value = False, True
            if self._holders:  # Another thread came in between.
                self._fix()

    def _fix(self) -> None:
        if self._resizable.value:
            self._must_restore, self._resizable.value = True, False

    def _move(self, reference: weakref.ref[Any], name: str, *args: Any, **kwargs: Any) -> Any:
        storage: Any = reference()
        if self._holders and not storage.is_shared():
            raise RuntimeError(
                "this tensor is registered as an RDMABuffer, or is part of a transfer, which would "
                "be left with freed memory; call share_memory_() before registering it, or first "
                "drop the buffer or wait for the transfer"
            )
        return getattr(type(storage), name)(storage, *args, **kwargs)


def pin_of(storage: UntypedStorage) -> Pin:
    """Return a storage's one pin. Torch keeps the storage's Python object as long as its memory."""
    attributes = vars(storage)
    pin: Pin = attributes.get("actormesh_pin") or attributes.setdefault(
        "actormesh_pin", Pin(storage)
    )
    return pin


def _impl_of(storage: UntypedStorage) -> int:
    address: int = storage._cdata  # noqa: SLF001 (torch's own name)
    return address


@functools.cache
def _resizable_offset() -> int:
    """Find the flag: it follows the size, and is all that tells these two storages apart there."""
    import torch

    size = 0x1357
    with torch.utils._python_dispatch._disable_current_modes():
        resizable = torch.UntypedStorage(size, device="cpu")
        fixed = torch.frombuffer(bytearray(size), dtype=torch.uint8).untyped_storage()
    on, off = (ctypes.string_at(_impl_of(each), _STORAGE_IMPL_BYTES) for each in (resizable, fixed))
    for offset in range(on.index(size.to_bytes(8, sys.byteorder)) + 8, _STORAGE_IMPL_BYTES):
        if (on[offset], off[offset]) == (1, 0):
            return offset
    raise RuntimeError(f"one-sided buffers do not know the storages of torch {torch.__version__}")
