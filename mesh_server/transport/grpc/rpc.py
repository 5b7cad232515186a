"""gRPC's options, local channels and servers, and the mapping between errors and statuses."""

import asyncio
import contextlib
import functools
import logging
import os
import traceback
import urllib.parse
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from mesh_server.model.errors import NotFoundError, RefusedError, UnreachableError
from mesh_server.model.failures import printable
from mesh_server.model.limits import MAX_RPC_MESSAGE

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Servicer = TypeVar("Servicer")
Request = TypeVar("Request")
Response = TypeVar("Response")

COORDINATOR_SERVICES = [
    "Allocation",
    "Spawn",
    "Supervision",
    "Logs",
    "Debugger",
    "Inspection",
    "Workspace",
    "Spares",
    "Guests",
]

_MAX_STATUS_TEXT = 2000  # Characters. gRPC drops a status whose metadata passes 8 KB.
_INTERNAL_ERROR = "internal error of actormesh"
_HANDLER_RAISED = "Unexpected <class "  # How `grpc.aio` begins the status of a handler that raised.

_log = logging.getLogger("actormesh")

_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_RPC_MESSAGE),
    ("grpc.enable_channelz", 0),
]
_CHANNEL_OPTIONS = [
    *_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
]
# On a slow link, a ping waits behind the data.
TCP_CHANNEL_OPTIONS = [*_CHANNEL_OPTIONS, ("grpc.http2.ping_timeout_ms", 600_000)]
# A process on this machine may be frozen for any time, so nothing that waits for it times out.
HANDSHAKE_SECONDS = 20
"""How long a server on a TCP port waits for a new connection to speak."""

_FOREVER_MS = 2**31 - 1
_LOCAL_OPTIONS = [
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 << 20),
    ("grpc.http2.settings_timeout", _FOREVER_MS),
]
_LOCAL_CHANNEL_OPTIONS = [
    *_CHANNEL_OPTIONS,
    *_LOCAL_OPTIONS,
    ("grpc.min_reconnect_backoff_ms", _FOREVER_MS),
    ("grpc.default_authority", "localhost"),
]
_LOCAL_SERVER_OPTIONS = [
    *_OPTIONS,
    ("grpc.server_handshake_timeout_ms", _FOREVER_MS),
    ("grpc.server_max_unrequested_time_in_server", _FOREVER_MS // 1000),
    ("grpc.keepalive_time_ms", _FOREVER_MS),
    *_LOCAL_OPTIONS,
]
TCP_SERVER_OPTIONS = [
    *_OPTIONS,
    ("grpc.so_reuseport", 0),
    # A caller that left while the network was cut never closes its connection. A ping finds out.
    ("grpc.keepalive_time_ms", 5_000),
    # No ping goes before the handshake is done. A caller gives that up after 20 s itself.
    ("grpc.server_handshake_timeout_ms", HANDSHAKE_SECONDS * 1000),
    ("grpc.keepalive_timeout_ms", 600_000),
    ("grpc.http2.ping_timeout_ms", 600_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]


class InternalError(RuntimeError):
    """A server met a bug in actormesh. The message ends with the traceback from that server."""

    @classmethod
    def from_exception(cls, error: BaseException, where: str) -> "InternalError":
        """Describe `error`, which was raised in `where`, briefly enough for a gRPC status."""
        heading = f"{_INTERNAL_ERROR} in {where}:\n"
        trace = printable("".join(traceback.format_exception(error)).rstrip())
        return cls(heading + trace[len(heading) - _MAX_STATUS_TEXT :])


_STATUS_CODES: dict[type[Exception], grpc.StatusCode] = {
    ValueError: grpc.StatusCode.INVALID_ARGUMENT,
    NotFoundError: grpc.StatusCode.NOT_FOUND,
    RefusedError: grpc.StatusCode.FAILED_PRECONDITION,
    PermissionError: grpc.StatusCode.UNAUTHENTICATED,
    UnreachableError: grpc.StatusCode.UNAVAILABLE,
}


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Reject what asyncio logs when two loops use `grpc.aio` and both wake for one event."""
    error = record.exc_info[1] if record.exc_info else None
    return not (isinstance(error, BlockingIOError) and "PollerCompletionQueue" in str(record.msg))


logging.getLogger("asyncio").addFilter(_is_worth_logging)


def unix_target(path: str) -> str:
    """Return gRPC's name for the socket at `path`."""
    return "unix:" + urllib.parse.quote(os.fsencode(path))


@contextlib.contextmanager
def polling() -> Iterator[None]:
    """Start the thread of `grpc.aio`, for a channel or server that is made inside to keep.

    If no thread can be started this raises, whereas their constructors would crash the process.
    """
    grpc.aio.init_grpc_aio()
    try:
        yield
    finally:
        grpc.aio.shutdown_grpc_aio()


@polling()
def local_channel(path: str) -> grpc.aio.Channel:
    """Return a channel to the Unix socket at `path`, for the running loop."""
    return grpc.aio.insecure_channel(unix_target(path), _LOCAL_CHANNEL_OPTIONS)


def blocking_channel(path: str) -> grpc.Channel:
    """Return a channel to the Unix socket at `path`, for a thread that has no loop."""
    return grpc.insecure_channel(unix_target(path), _LOCAL_CHANNEL_OPTIONS)


@polling()
def local_server(path: str, services: Iterable[str]) -> grpc.aio.Server:
    """Return a server, not yet started, on the Unix socket at `path`."""
    server = grpc.aio.server(options=_LOCAL_SERVER_OPTIONS)
    server.add_insecure_port(unix_target(path))
    describe(server, services)
    return server


def describe(server: grpc.aio.Server, services: Iterable[str]) -> None:
    """Add the health service, and reflection for the named services of `mesh_api.v1`."""
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
    names = [f"mesh_api.v1.{name}" for name in services]
    reflection.enable_server_reflection(
        [*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )


def status_of(error: Exception) -> tuple[grpc.StatusCode, str]:
    """Return the status that carries `error` to a client. An unexpected one gives a traceback."""
    for kind, code in _STATUS_CODES.items():
        if isinstance(error, kind):
            return code, printable(str(error))[:_MAX_STATUS_TEXT]
    if not isinstance(error, InternalError):
        _log.error("a request failed with an %s", _INTERNAL_ERROR, exc_info=error)
        error = InternalError.from_exception(error, f"process {os.getpid()}")
    return grpc.StatusCode.INTERNAL, str(error)


def is_internal_error(code: grpc.StatusCode, text: str) -> bool:
    """Whether a status reports a bug in the server.

    The code cannot tell, since gRPC itself gives INTERNAL and UNKNOWN for a reset connection.
    """
    if code is grpc.StatusCode.UNKNOWN:
        return text.startswith(_HANDLER_RAISED)
    return code is grpc.StatusCode.INTERNAL and text.startswith(_INTERNAL_ERROR)


def error_of(code: grpc.StatusCode, text: str) -> Exception:
    """Return the exception for a status. One that no server of ours sent is `UnreachableError`."""
    if is_internal_error(code, text):
        is_marked = text.startswith(_INTERNAL_ERROR)
        return InternalError(text if is_marked else f"{_INTERNAL_ERROR}: {text}")
    kinds = (kind for kind, known in _STATUS_CODES.items() if known == code)
    return next(kinds, UnreachableError)(text)


def handler(
    method: Callable[[Servicer, Request, Context], Awaitable[Response]],
) -> Callable[[Servicer, Request, Context], Coroutine[Any, Any, Response]]:
    """Make a servicer's method end its call with the `status_of` any exception that it raises."""

    @functools.wraps(method)
    async def translating(self: Servicer, request: Request, context: Context) -> Response:
        try:
            return await method(self, request, context)
        except grpc.aio.BaseError:  # The call has been aborted, or its client has gone.
            raise
        except Exception as error:
            await context.abort(*status_of(error))

    return translating


async def answer(call: Awaitable[Response]) -> Response:
    """Await a unary call, and raise the `error_of` its status if it fails."""
    try:
        return await call
    except grpc.aio.AioRpcError as error:
        raise error_of(error.code(), error.details() or error.code().name) from None


async def answer_unless_closed(call: Awaitable[Response], reason: Callable[[], str]) -> Response:
    """Like `answer`, but raise `UnreachableError(reason())` if this end closes the channel."""
    try:
        return await answer(call)
    except asyncio.CancelledError:  # gRPC reports the closing as a cancellation.
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise UnreachableError(reason()) from None


async def until_cancelled(work: Awaitable[None]) -> None:
    """Await a streaming handler's work, and hide a cancellation, which gRPC would log."""
    with contextlib.suppress(asyncio.CancelledError):
        await work
