"""The C library calls, and the facts from `/proc`, that the standard library lacks."""

import ctypes
import os
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_MPOL_BIND = 2
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "riscv64": 237, "ppc64le": 261}
_WORD_BITS = 8 * ctypes.sizeof(ctypes.c_ulong)

_libc = ctypes.CDLL(None, use_errno=True)
_libc.prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
_libc.getenv.restype = ctypes.c_void_p


def signal_on_parent_death(number: int) -> None:
    """Have the kernel send this signal when the parent thread ends; 0 for none."""
    _check(_libc.prctl(_PR_SET_PDEATHSIG, number, 0, 0, 0))


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent ends."""
    _check(_libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))


def bind_memory(nodes: set[int]) -> None:
    """Allocate only from these NUMA nodes from now on."""
    machine = os.uname().machine
    if machine not in _SET_MEMPOLICY:
        raise ValueError(f"binding memory is not supported on {machine}")
    mask = (ctypes.c_ulong * (max(nodes) // _WORD_BITS + 1))()
    for node in nodes:
        mask[node // _WORD_BITS] |= 1 << node % _WORD_BITS
    bits = ctypes.c_ulong(len(mask) * _WORD_BITS + 1)
    _check(_libc.syscall(ctypes.c_long(_SET_MEMPOLICY[machine]), _MPOL_BIND, mask, bits))


def start_time_of(pid: int) -> int | None:
    """Return the clock tick at which a process of this machine started, or None if it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if fields[0] == b"Z" else int(fields[19])


def overwrite_variable(name: str, value: str) -> None:
    """Overwrite a variable's value in memory, if the new one has the same length.

    `/proc/PID/environ` shows such a change, but not one made by `setenv`.
    """
    address, data = _libc.getenv(name.encode()), value.encode()
    if address and len(ctypes.string_at(address)) == len(data):
        ctypes.memmove(address, data, len(data))


def flush_c_streams() -> None:
    """Write out what C code has printed."""
    _libc.fflush(None)


def at_c_exit(function: str, argument: int) -> None:
    """Call a C library function when the process exits, after Python has ended. Last runs first."""
    _libc["__cxa_atexit"](_libc[function], ctypes.c_void_p(argument), None)


def restore_default_action(number: int) -> None:
    """Give a signal the system's default action. Unlike `signal.signal`, any thread may."""
    _libc.signal(number, None)


def _check(result: int) -> None:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
