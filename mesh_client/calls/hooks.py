"""The hook around a send. `mesh_client.actors.hooks` has those of procs and endpoints."""

from collections.abc import Callable
from typing import Literal

from mesh_api.v1.endpoints_pb2 import FRAME_KIND_ENDED, FRAME_KIND_RESULT, Frame
from mesh_client.calls.features import Hook
from mesh_client.calls.interface import EndpointOptions

Ending = Literal["ok", "error", "lost", "abandoned", "sent"]
"""How a send ended: every rank replied; an endpoint raised; an actor or its proc had ended; it was
cancelled or timed out; or it left, and wanted no reply."""


class Send:
    """One message that is about to go to some actors, as `on_send` hooks see it.

    Attributes:
        mesh_name, endpoint: What is called.
        options: What the endpoint's decorator says. None for a method that has no decorator.
        ranks: How many actors the message goes to.
        wants_reply: False for a broadcast.
        frame: Fields to add to the message. Each actor finds the strings that are put in
            `frame.metadata` in its `message.frame.metadata`.
        on_end: A hook whose functions are each called once, with the `Ending`. That is usually on
            the I/O loop, so they must not block.
    """

    def __init__(
        self,
        mesh_name: str,
        endpoint: str,
        options: EndpointOptions | None,
        ranks: int,
        wants_reply: bool,
    ) -> None:
        self.mesh_name = mesh_name
        self.endpoint = endpoint
        self.options = options
        self.ranks = ranks
        self.wants_reply = wants_reply
        self.frame = Frame()
        self.on_end: Hook[Callable[[Ending], object]] = Hook()
        self._trouble: Ending | None = None

    def note_reply(self, kind: int, *, is_last: bool) -> None:
        """For the core: take account of one rank's reply or failure."""
        if kind == FRAME_KIND_ENDED:
            self._trouble = "lost"
        elif kind != FRAME_KIND_RESULT:
            self._trouble = self._trouble or "error"
        if is_last:
            self.end("ok")

    def end(self, ending: Ending) -> None:
        """For the core: report the end, as `ending` unless a rank has failed."""
        hook, self.on_end = self.on_end, Hook()
        hook.notify(self._trouble or ending)


on_send: Hook[Callable[[Send], object]] = Hook()
"""Called on the sending thread before each message to an endpoint. The sender gets its errors."""
