"""The I/O loop: the thread that does a process's networking, while user code has the others."""

import asyncio
import atexit
import functools
import os
import threading

import uvloop

from mesh_server.transport.bulk import segments

_TRIM_SECONDS = 2.0
_STOP_SECONDS = 5.0
_starting = threading.RLock()

thread_id: int | None = None
"""The `threading.get_ident` of the I/O loop's thread, once that has started."""

forked = False
"""Whether this process was forked from one with an I/O loop. That loop and gRPC are lost to it."""


def io_loop() -> asyncio.AbstractEventLoop:
    """Return the process's one I/O loop, which runs on a thread of its own from first use."""
    with _starting:
        loop, thread = _start()
    if not thread.is_alive():
        raise RuntimeError("meshes cannot be used any more, because this process is exiting")
    return loop


def refuse_forked() -> None:
    """Raise `RuntimeError` in a process that was forked from a proc."""
    if forked:
        raise RuntimeError(
            "meshes cannot be used in a forked child: their threads and links stay with the parent"
        )


def keep_trimming(loop: asyncio.AbstractEventLoop) -> None:
    """Have `loop` free idle shared memory from now on."""
    segments.trim()
    loop.call_later(_TRIM_SECONDS, keep_trimming, loop)


@functools.cache
def _start() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    global thread_id
    loop = uvloop.new_event_loop()
    loop.call_soon(keep_trimming, loop)
    thread = threading.Thread(target=loop.run_forever, name="mesh-io", daemon=True)
    thread.start()
    thread_id = thread.ident
    return loop, thread


@atexit.register
def _stop() -> None:
    """Stop the loop, which would otherwise call into the finalized interpreter and crash."""
    if thread_id:
        loop, thread = _start()
        if thread.is_alive():
            loop.call_soon_threadsafe(loop.stop)
            thread.join(_STOP_SECONDS)


def _after_fork() -> None:
    global forked
    forked = thread_id is not None


os.register_at_fork(after_in_child=_after_fork)
