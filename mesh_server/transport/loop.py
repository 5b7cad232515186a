"""The I/O loop of a process whose main thread belongs to user code."""

import asyncio
import atexit
import functools
import threading

import uvloop

from mesh_server.transport.bulk import segments

_TRIM_SECONDS = 2.0
_STOP_SECONDS = 5.0
_starting = threading.Lock()


def io_loop() -> asyncio.AbstractEventLoop:
    """Return the process's one I/O loop, which runs on a thread of its own from first use."""
    with _starting:
        loop, thread = _start()
    if not thread.is_alive():
        raise RuntimeError("meshes cannot be used any more, because this process is exiting")
    return loop


def loop_has_started() -> bool:
    """Whether `io_loop` was called, here or in a process that this one was forked from."""
    return bool(_start.cache_info().currsize)


@functools.cache
def _start() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    loop = uvloop.new_event_loop()
    loop.call_soon(keep_trimming, loop)
    thread = threading.Thread(target=loop.run_forever, name="mesh-io", daemon=True)
    thread.start()
    return loop, thread


@atexit.register
def _stop() -> None:
    """A loop that ran on would call into the interpreter after its end, and crash the process."""
    if loop_has_started():
        loop, thread = _start()
        if thread.is_alive():
            loop.call_soon_threadsafe(loop.stop)
            thread.join(_STOP_SECONDS)


def keep_trimming(loop: asyncio.AbstractEventLoop) -> None:
    """Have `loop` free idle shared memory from now on."""
    segments.trim()
    loop.call_later(_TRIM_SECONDS, keep_trimming, loop)
