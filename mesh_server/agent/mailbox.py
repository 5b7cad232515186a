"""The queue of messages that wait for one actor."""

import bisect
import collections
import contextlib
import enum
import logging
import math
import time
import weakref
from collections.abc import Callable, Container
from typing import Protocol, cast

from mesh_api.v1.agent_pb2 import Supervise
from mesh_api.v1.common_pb2 import Failure
from mesh_api.v1.endpoints_pb2 import (
    FRAME_KIND_CREDIT,
    FRAME_KIND_ENDED,
    FRAME_KIND_ITEM,
    FRAME_KIND_STOPPING,
    Frame,
)
from mesh_server.agent.peers import Peer
from mesh_server.model.ids import ProcId
from mesh_server.model.limits import CREDIT_STEP, MESSAGE_OVERHEAD
from mesh_server.model.recent import Recent
from mesh_server.model.timing import BOUNDS, SHORTEST, Timing
from mesh_server.transport.bulk.segments import Segment

_log = logging.getLogger("actormesh")

_MOST_UNWANTED = 65536
_NO_FRAME = Frame()


class SenderState:
    """What a mailbox keeps about one proc that sends to it."""

    __slots__ = ("cancelled", "credit_due", "items", "last_taken", "peer", "streams", "unwanted")

    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        self.credit_due = 0
        """The bytes of its messages that have left the mailbox, and that it has not heard of."""
        self.last_taken: dict[int, int] = collections.defaultdict(int)
        """For each of its slots, the sequence number of the last CALL that left the mailbox."""
        self.items: dict[int, Message] = {}
        """For each of its slots, this rank's own arguments for the CALL that follows."""
        self.cancelled: set[int] = set()
        """The ids of its queued calls that it has cancelled."""
        self.unwanted: Recent[int, None] = Recent(_MOST_UNWANTED)
        """The ids of its calls that it no longer waits for."""
        self.streams: weakref.WeakValueDictionary[int, StreamCall] = weakref.WeakValueDictionary()
        """The streams that it has opened, by call id."""


class Standing:
    """What a stop does about a message. These are plain numbers, as an enum is slower to read."""

    ACCEPTED = 0  # The stop waits for it, and for the messages that it sends.
    LATE = 1  # It came during the stop, from no accepted work. Only its own actor waits for it.
    EXCUSED = 2  # Nothing waits for it.
    CUT_OFF = 3  # It has been given up, and its caller has been told.


class Message:
    """One request to run an endpoint."""

    __slots__ = (
        "__weakref__",
        "call_id",
        "cost",
        "frame",
        "is_item",
        "item",
        "memory",
        "sender",
        "standing",
        "started",
    )

    is_plain = True
    """False for the opening of a stream, and for its steps."""

    def __init__(self, sender: SenderState, frame: Frame, segment: Segment | None) -> None:
        self.sender = sender
        self.frame = frame
        self.call_id = frame.call_id
        """Zero if the sender wants no reply."""
        self.cost = len(frame.payload) + frame.credit + MESSAGE_OVERHEAD
        self.memory: memoryview | None = None
        """The mapped segment of a large message."""
        self.is_item = False
        self.standing = Standing.ACCEPTED
        self.item: Message | None = None
        """The ITEM that holds this rank's own arguments, if the caller used `per_rank`."""
        self.started = 0.0
        """When it left the mailbox, by `time.monotonic`."""
        if segment:
            self.cost += segment.size
            with contextlib.suppress(OSError):  # Decoding then fails, and only this call with it.
                self.memory = segment.take() if _has_one_receiver(frame) else segment.map()

    @property
    def is_excused(self) -> bool:
        """Whether no stop waits for it."""
        return (
            self.standing >= Standing.EXCUSED
            or self.frame.daemon
            or self.call_id in self.sender.unwanted
        )

    @property
    def is_from_before_stop(self) -> bool:
        """Whether it was accepted in its own right, and not because other work sent it."""
        return self.standing == Standing.ACCEPTED and not self.frame.follow_up

    def excuse(self) -> None:
        """Keep stops from waiting for it."""
        self.standing = max(self.standing, Standing.EXCUSED)


class StepCause(enum.Enum):
    """Why a paused generator is to be looked at."""

    CONTINUE = enum.auto()  # It has credit left.
    CREDIT = enum.auto()  # Its reader has room for another batch.
    CLOSE = enum.auto()  # Its reader has gone.


class StreamCall(Message):
    """A request to run a generator. It counts as running until that has ended, even when paused."""

    is_plain = False

    def __init__(
        self,
        sender: SenderState,
        frame: Frame,
        segment: Segment | None,
        deliver: Callable[["StreamStep"], object],
    ) -> None:
        super().__init__(sender, frame, segment)
        self.standing = Standing.LATE  # What it sends must not keep a stop going for ever.
        self.deliver = deliver
        """Takes each step to the actor. Any thread may call."""
        self.is_lockstep = math.prod(frame.ranks.sizes) > 1
        self.is_abandoned = False
        """Whether its reader has gone."""
        self.is_in_step = False
        """Whether its generator is on its way from one `yield` to the next."""
        self.awaits_turn = False
        """Whether an async actor has paused it, and must finish its current message first."""

    @property
    def is_excused(self) -> bool:
        """Whether it may be cut off to let a stop go on."""
        return super().is_excused or (self.is_abandoned and self.is_in_step)

    def request_step(self, cause: StepCause) -> None:
        """Have the actor look at the generator. Any thread may call."""
        self.deliver(StreamStep(self, cause))


class StreamStep(Message):
    """A generator's place in the queue. Like an ITEM, it is no call, and is not counted as one."""

    is_plain = False

    def __init__(self, call: StreamCall, cause: StepCause) -> None:
        super().__init__(call.sender, _NO_FRAME, None)
        self.is_item, self.standing = True, Standing.LATE
        self.call = call
        self.cause = cause


class MailboxConsumer(Protocol):
    """Runs the actor of a mailbox. Its methods only pass requests on, and never block."""

    def wake(self) -> None:
        """Have the actor look at its mailbox. Any thread may call."""

    def supervise(self, command: Supervise) -> None:
        """Have the actor handle the failure of something that it owns."""

    def cancel(self, sender: SenderState, call_id: int) -> None:
        """Cancel this call, if it is running and can be cancelled."""

    def clean_up(self) -> None:
        """Give up the remaining work, run `__cleanup__` and report `ended`."""


class Mailbox:
    """The I/O loop and the main thread put messages in, and the actor's thread takes them out.

    It exists from the first message for the actor, which may come before the actor does. Putting
    is one append, so it needs no lock. The same frame may be put twice, after an interrupted send
    or read: `take`, which only one thread runs, drops the repeat.
    """

    def __init__(self, actor_mesh: int, rank: int) -> None:
        self.actor_mesh = actor_mesh
        self.rank = rank
        self.consumer: MailboxConsumer | None = None
        self.queue: collections.deque[Message] = collections.deque()
        self.running: dict[Message, None] = {}
        """The messages that have been taken, and are not finished."""
        self.refusal: Failure | None = None
        """Set once a stop has reached the actor. It is what refused and dropped calls get."""
        self.admits: Container[int] | None = None
        """During a stop, the proc meshes whose messages still come in. None admits everyone."""
        self.progress = 0
        """How many messages have finished that show a stop to be getting on."""
        self.timings: dict[str, Timing] | None = collections.defaultdict(Timing)
        """How long the messages of each endpoint have taken. None in a job without a history."""
        self._has_warned = False
        self.sealed = False
        """Set once the actor will take nothing more out."""
        self.senders: dict[ProcId, SenderState] = {}

    @property
    def depth(self) -> int:
        """How many calls are waiting. Any thread may ask."""
        return sum(not message.is_item for message in self.queue.copy())

    def unfinished(self) -> list[Message]:
        """Return the calls that are running, and then those that wait. Any thread may ask."""
        queued = self.queue.copy()  # First, as a message enters `running` before it leaves this.
        return [each for each in dict.fromkeys([*self.running.copy(), *queued]) if not each.is_item]

    def sender(self, peer: Peer) -> SenderState:
        """Return the state of a sender, which from now on will hear of the actor's end."""
        return self.senders.get(peer.id) or self.senders.setdefault(peer.id, SenderState(peer))

    def put(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        """Queue a CALL or an ITEM, or refuse it if the actor is stopping. On the I/O loop."""
        sender = self.sender(peer)
        if frame.opens_stream:  # A repeat must not displace the first.
            message: Message = StreamCall(sender, frame, segment, self._put_step)
            sender.streams.setdefault(frame.call_id, cast(StreamCall, message))
        else:
            message = Message(sender, frame, segment)
        message.is_item = frame.kind == FRAME_KIND_ITEM
        if self.admits is not None and peer.id.mesh not in self.admits:
            self._refuse(message)
        elif not self.sealed:
            if self.admits is not None and not frame.follow_up:
                message.standing = Standing.LATE
            self.queue.append(message)
            if self.consumer and not message.is_item:
                self.consumer.wake()

    def try_put(self, peer: Peer, frame: Frame) -> bool:
        """Queue a small CALL from a known sender on any thread, or return False."""
        sender, consumer = self.senders.get(peer.id), self.consumer
        if sender is None or consumer is None or self.refusal or self.sealed or frame.opens_stream:
            return False
        self.queue.append(Message(sender, frame, None))
        consumer.wake()
        return True

    def take(self) -> Message | None:
        """Return the next call to run, or None. The taker must `return_credit`, and `finish` it."""
        while not self.sealed:
            try:
                message = self.queue[0]
                message.started = time.monotonic()
                self.running[message] = None
                self.queue.popleft()
            except IndexError:
                break
            if self._is_to_run(message):
                return message
            del self.running[message]
        return None

    def finish(self, message: Message) -> None:
        """Record that a message from `take` has ended."""
        del self.running[message]
        if self.timings is not None:
            seconds = time.monotonic() - message.started
            timing = self.timings[message.frame.endpoint]
            timing.seconds += seconds
            timing.counts[0 if seconds < SHORTEST else bisect.bisect(BOUNDS, seconds)] += 1
            if self.refusal:
                timing.errors += message.standing == Standing.CUT_OFF
        if self.refusal:
            self.progress += message.is_from_before_stop or self.admits == ()

    def fail(self, message: Message) -> None:
        """Tell the caller of a message, if it has one, that the stop keeps it from a reply."""
        if message.call_id:
            ended = Frame(kind=FRAME_KIND_ENDED, call_id=message.call_id, rank=self.rank)
            ended.failure.CopyFrom(self.refusal or Failure())
            message.sender.peer.send(ended)

    def set_wanted(self, peer: Peer, call_id: int, is_wanted: bool) -> None:
        """Record whether a caller still waits for its call. On the I/O loop."""
        unwanted = self.sender(peer).unwanted
        if not (self.queue or self.running):
            unwanted.clear()
        elif is_wanted:
            unwanted.pop(call_id, None)
        else:
            unwanted[call_id] = None

    def admit_only(self, proc_meshes: Container[int]) -> None:
        """Refuse the messages of all other procs from now on, and tell them. On the I/O loop."""
        self.admits = proc_meshes
        for proc, sender in self.senders.items():
            if proc.mesh not in proc_meshes:
                self._say_stopping(sender)

    def _say_stopping(self, sender: SenderState) -> None:
        frame = Frame(kind=FRAME_KIND_STOPPING, actor_mesh=self.actor_mesh, failure=self.refusal)
        sender.peer.send(frame)

    def _refuse(self, message: Message) -> None:
        self.fail(message)
        self._say_stopping(message.sender)
        if not (message.call_id or message.is_item or self._has_warned):
            self._has_warned = True
            _log.warning("a stopping actor dropped a broadcast of %s()", message.frame.endpoint)

    def _is_to_run(self, message: Message) -> bool:
        """Give a call its item. False for an item, a repeat, and a call that is given up."""
        sender, slot, sequence = message.sender, message.frame.slot, message.frame.sequence
        if message.is_item:
            if not message.is_plain:
                return True
            sender.items[slot] = message
            return False
        if sequence <= sender.last_taken[slot]:
            return False
        sender.last_taken[slot] = sequence
        # An item with another number belongs to a send that was interrupted before its CALL.
        item = sender.items.pop(slot, None) if sender.items else None
        if item and item.frame.sequence == sequence:
            message.item = item
            message.cost += item.cost
        elif message.frame.has_item:  # Its sender died, and was forgotten, between the two.
            return False
        if message.call_id not in sender.cancelled and message.standing != Standing.CUT_OFF:
            return True
        sender.cancelled.discard(message.call_id)
        self.return_credit(message)
        return False

    def return_credit(self, message: Message) -> None:
        """Let a message's sender use its room again. Credit goes back in steps."""
        sender = message.sender
        sender.credit_due += message.cost
        if sender.credit_due >= CREDIT_STEP:
            credit, sender.credit_due = sender.credit_due, 0
            sender.peer.send(
                Frame(kind=FRAME_KIND_CREDIT, actor_mesh=self.actor_mesh, credit=credit)
            )

    def cancel(self, peer: Peer, call_id: int, slot: int) -> None:
        """Drop a queued call, or cancel a running one. On the I/O loop."""
        sender = self.senders.get(peer.id)
        if stream := sender and sender.streams.get(call_id):
            self.abandon(stream)
        elif sender:
            self.set_wanted(peer, call_id, False)
            sender.cancelled.add(call_id)  # First, in case `take` is at this very call.
            if call_id <= sender.last_taken.get(slot, 0):
                sender.cancelled.discard(call_id)
                if self.consumer:
                    self.consumer.cancel(sender, call_id)

    def resume(self, peer: Peer, call_id: int) -> None:
        """Give a stream credit for another batch of items. On the I/O loop."""
        if stream := (sender := self.senders.get(peer.id)) and sender.streams.get(call_id):
            stream.request_step(StepCause.CREDIT)

    def forget(self, sender: SenderState) -> None:
        """Drop what is kept about a proc that has gone, and close its streams. On the I/O loop."""
        del self.senders[sender.peer.id]
        for stream in list(sender.streams.values()):
            self.abandon(stream)

    def abandon(self, stream: StreamCall) -> None:
        """Have the generator of a stream closed, in its turn. On the I/O loop."""
        if not stream.is_abandoned:
            stream.is_abandoned = True
            stream.request_step(StepCause.CLOSE)
            if self.consumer:
                self.consumer.cancel(stream.sender, stream.call_id)

    def _put_step(self, step: StreamStep) -> None:
        if not self.sealed:
            self.queue.append(step)
            if self.consumer:
                self.consumer.wake()

    def seal(self) -> None:
        """Drop what is queued and all that comes later. Any thread may call."""
        self.sealed = True
        self.queue.clear()

    def close(self, failure: Failure) -> None:
        """Seal the mailbox, and tell everyone who ever sent here that no reply will come."""
        self.seal()
        for sender in self.senders.values():
            sender.peer.send(ended_frame(self.actor_mesh, failure))


def _has_one_receiver(frame: Frame) -> bool:
    is_for_one_rank = frame.HasField("ranks") and math.prod(frame.ranks.sizes) == 1
    return is_for_one_rank and not frame.shares_segment


def ended_frame(actor_mesh: int, failure: Failure) -> Frame:
    """Return the frame which tells a sender that an actor has ended."""
    return Frame(kind=FRAME_KIND_ENDED, actor_mesh=actor_mesh, failure=failure)
