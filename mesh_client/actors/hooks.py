"""The hooks of a proc's life and of an endpoint's run. `calls.hooks` has the one around a send."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

from mesh_client.calls.features import Hook
from mesh_client.calls.scope import ProcContext, RunningActor
from mesh_server.agent.mailbox import Message

before_join: Hook[Callable[[bool], object]] = Hook()
"""Called on the main path of a process that is about to join a job, with True in the controller.
An exception keeps the job, or the proc, from starting."""

on_proc_start: Hook[Callable[[ProcContext], object]] = Hook()
"""Called on the I/O loop for each proc of this process, before its bootstrap. It must not block."""

on_proc_end: Hook[Callable[[ProcContext], object]] = Hook()
"""Called on the I/O loop when a proc ends in order, after its actors' cleanup. It can still send,
but must not block. A proc that is killed does not call it."""

before_exit: Hook[Callable[[], object]] = Hook()
"""Called as the process exits, once its jobs have ended. It may block for a bounded time."""

proc_environment: Hook[Callable[[], Mapping[str, str]]] = Hook()
"""Returns environment variables for the procs that this process spawns."""

around_endpoint: Hook[Callable[[RunningActor, Message], AbstractContextManager[object]]] = Hook()
"""Returns a context manager, within which an actor runs one message and sends its result. It sees
any exception of the endpoint, an `asyncio.CancelledError` included, and cannot swallow it."""

on_endpoint_error: Hook[Callable[[RunningActor, Message, BaseException], object]] = Hook()
"""Called on the actor's thread when an endpoint has raised, before the caller is told. Unlike
`around_endpoint`, it costs nothing while calls succeed."""
