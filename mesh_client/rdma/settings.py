"""`MESH_RDMA`, the setting that says whether buffers cross hosts through NIXL."""

import functools
import os
from pathlib import Path

VARIABLE = "MESH_RDMA"
CHOICES = ("nixl", "off")

_DEVICES = Path("/sys/class/infiniband")  # RoCE and EFA adapters are listed there too.


def uses_nixl() -> bool:
    """Whether this process uses NIXL. `ValueError` if the setting has no known value."""
    return _choice() == "nixl"


def unused_devices() -> str:
    """Return the names of this host's RDMA devices, unless the user has made a choice."""
    return "" if _choice() else _devices()


def _choice() -> str:
    choice = os.environ.get(VARIABLE, "").strip().lower()
    if choice and choice not in CHOICES:
        raise ValueError(f"{VARIABLE} is {os.environ[VARIABLE]!r}; it must be 'nixl' or 'off'")
    return choice


@functools.cache
def _devices() -> str:
    return ", ".join(sorted(device.name for device in _DEVICES.glob("*")))
