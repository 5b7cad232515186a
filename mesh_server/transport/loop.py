"""The I/O loop of a process whose main thread belongs to user code."""

import asyncio
import functools
import threading

import uvloop

from mesh_server.transport import segments

_TRIM_SECONDS = 2.0
_starting = threading.Lock()


def io_loop() -> asyncio.AbstractEventLoop:
    """Return the process's one I/O loop, which runs on a thread of its own from first use."""
    with _starting:
        return _start()


def loop_has_started() -> bool:
    """Whether `io_loop` was called, here or in a process that this one was forked from."""
    return bool(_start.cache_info().currsize)


@functools.cache
def _start() -> asyncio.AbstractEventLoop:
    loop = uvloop.new_event_loop()
    loop.call_soon(keep_trimming, loop)
    threading.Thread(target=loop.run_forever, name="mesh-io", daemon=True).start()
    return loop


def keep_trimming(loop: asyncio.AbstractEventLoop) -> None:
    """Have `loop` free idle shared memory from now on."""
    segments.trim()
    loop.call_later(_TRIM_SECONDS, keep_trimming, loop)
