"""Reads a blocking gRPC stream in a way that Ctrl-C can safely interrupt.

gRPC waits for a stream's next message in Python code that takes and releases a lock. A
`KeyboardInterrupt` in the middle of that code can leave the lock held, so that closing the channel
hangs, or release it twice, which raises `RuntimeError`. Python raises `KeyboardInterrupt` only on
the main thread, so another thread does that wait.
"""

import queue
import threading
from collections.abc import Generator
from typing import Protocol, TypeVar

T_co = TypeVar("T_co", covariant=True)


class StreamingCall(Protocol[T_co]):
    """What a blocking stub returns for an RPC whose responses are a stream."""

    def __next__(self) -> T_co: ...

    def cancel(self) -> object: ...


def read_stream(call: StreamingCall[T_co]) -> Generator[T_co, None, None]:
    """Yield the responses of `call`, and raise the error that it ends with, if any.

    A thread reads at most one response ahead, so a slow consumer still slows the server. When the
    iteration ends in any way, the call is cancelled and the thread is joined.
    """
    # `SimpleQueue` is written in C, so no interrupt can stop one of its operations halfway.
    responses: queue.SimpleQueue[T_co | Exception] = queue.SimpleQueue()
    read_more: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def read() -> None:
        try:
            responses.put(next(call))
            while read_more.get():
                responses.put(next(call))
        except Exception as ending:
            responses.put(ending)

    reader = threading.Thread(target=read, name="stream-reader", daemon=True)
    reader.start()
    try:
        while not isinstance(response := responses.get(), Exception):
            read_more.put(True)
            yield response
    finally:
        read_more.put(False)
        call.cancel()
        reader.join()
    if not isinstance(response, StopIteration):
        raise response
