"""`StreamWriter`: the actor's end of a stream. `calls/stream.py` is the reader's.

A generator runs one *step* at a time, from one `yield` to the next. Each step waits its turn in the
mailbox, so a paused generator holds up nothing. Items count in *batches*: a generator starts with
credit for two, and earns another whenever the reader takes the last item of one.

A stream of several ranks runs in *lockstep*. Each of its steps is a batch that the reader asks for,
so it falls between the same two messages on every rank, as collectives need.
"""

import contextlib
import logging
from collections.abc import Iterator

from mesh_api.v1.endpoints_pb2 import FRAME_KIND_YIELD, Frame
from mesh_client.calls.remote_exceptions import RemoteException
from mesh_client.calls.scope import RunningActor
from mesh_server.agent.mailbox import Standing, StepCause, StreamCall
from mesh_server.model.limits import CREDIT_STEP
from mesh_server.transport import codec

BATCH_ITEMS = 64
BATCH_BYTES = CREDIT_STEP

_log = logging.getLogger("actormesh")


class StreamWriter:
    """Sends one generator's items, and decides when it runs. Use it on the actor's thread."""

    def __init__(self, actor: RunningActor, call: StreamCall) -> None:
        self.call = call
        self._actor = actor
        self._head = Frame(
            kind=FRAME_KIND_YIELD, call_id=call.call_id, rank=actor.mailbox.rank
        ).SerializeToString()
        self._batches = 1 if call.is_lockstep else 2
        self._items = self._bytes = 0
        """The size of the current batch."""
        self._is_due = True
        """Whether a step is running, or one that the writer has asked for is queued."""
        self._has_seen_close = False

    @property
    def must_stop(self) -> bool:
        """Whether the generator is to be closed, in place of its next step."""
        call = self.call
        if call.standing == Standing.CUT_OFF or self._actor.has_ended:
            return True
        return self._has_seen_close and not self._batches if call.is_lockstep else call.is_abandoned

    def send(self, item: object) -> None:
        """Send a copy of an item, and ask for the next step if there is credit for it."""
        self.call.is_in_step = False
        data, segment = codec.encode(item, "the item")
        frame, peer = Frame(), self.call.sender.peer
        frame.payload = data
        if segment:
            frame.segment_size = segment.size
        self._items += 1
        self._bytes += len(data) + frame.segment_size
        if self.call.is_lockstep or self._items == BATCH_ITEMS or self._bytes >= BATCH_BYTES:
            frame.ends_batch = True
            self._items = self._bytes = 0
            self._batches -= 1
        peer.link.send(peer.header + self._head + frame.SerializeToString(), segment)
        self._is_due = self._batches > 0
        if self._is_due:
            self.call.request_step(StepCause.CONTINUE)

    def admit(self, cause: StepCause) -> bool:
        """Take in a request for a step, and return whether the generator is to wake for it."""
        self._batches += cause is StepCause.CREDIT
        self._has_seen_close |= cause is StepCause.CLOSE
        was_due, self._is_due = self._is_due, True
        return cause is StepCause.CONTINUE or not was_due

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Wrap the closing of the generator. No reader is left for its errors, so log them."""
        self.call.is_in_step = False
        try:
            yield
        except Exception as error:
            _log.error(
                "%s() of %s raised while it was being closed:\n%s",
                *(self.call.frame.endpoint, self._actor.title),
                RemoteException.of(error).traceback.rstrip(),
            )

    def wrong_kind(self, returned: object, wanted: str) -> TypeError:
        """Return the error for a method that did not give the kind of generator that is wanted."""
        name = self.call.frame.endpoint
        return TypeError(
            f"{name}() returned a {type(returned).__name__}, where iter needs {wanted}"
        )
