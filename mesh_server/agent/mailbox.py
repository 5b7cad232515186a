"""The queue of messages that wait for one actor."""

import collections
import contextlib
import time
from typing import Protocol

from mesh_api.v1.agent_pb2 import Supervise
from mesh_api.v1.common_pb2 import Failure
from mesh_api.v1.endpoints_pb2 import FRAME_KIND_CREDIT, FRAME_KIND_ENDED, FRAME_KIND_ITEM, Frame
from mesh_server.agent.peers import Peer
from mesh_server.model.ids import ProcId
from mesh_server.model.limits import CREDIT_STEP, MESSAGE_OVERHEAD
from mesh_server.transport.bulk.segments import Segment


class SenderState:
    """What a mailbox keeps about one proc that sends to it."""

    __slots__ = ("cancelled", "credit_due", "items", "last_taken", "peer")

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


class Message:
    """One request to run an endpoint."""

    __slots__ = ("call_id", "cost", "frame", "is_item", "item", "memory", "sender", "started")

    def __init__(self, sender: SenderState, frame: Frame, segment: Segment | None) -> None:
        self.sender = sender
        self.frame = frame
        self.call_id = frame.call_id
        """Zero if the sender wants no reply."""
        self.cost = len(frame.payload) + frame.credit + MESSAGE_OVERHEAD
        self.memory: memoryview | None = None
        """The mapped segment of a large message."""
        self.is_item = False
        self.item: Message | None = None
        """The ITEM that holds this rank's own arguments, if the caller used `per_rank`."""
        self.started = 0.0
        """When it left the mailbox, by `time.monotonic`."""
        if segment:
            self.cost += segment.size
            with contextlib.suppress(OSError):  # Decoding then fails, and only this call with it.
                self.memory = segment.map()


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
        self.refusal: Failure | None = None
        """Set once the actor is stopping. Nothing more comes in, and callers get this failure."""
        self.sealed = False
        """Set once the actor will take nothing more out."""
        self.senders: dict[ProcId, SenderState] = {}

    @property
    def depth(self) -> int:
        """How many calls are waiting. Any thread may ask."""
        return sum(not message.is_item for message in self.queue.copy())

    def put(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        """Queue a CALL or an ITEM, or refuse it if the actor is stopping. On the I/O loop."""
        sender = self.senders.get(peer.id) or self.senders.setdefault(peer.id, SenderState(peer))
        if self.refusal and frame.call_id:
            ended = Frame(kind=FRAME_KIND_ENDED, call_id=frame.call_id, rank=self.rank)
            ended.failure.CopyFrom(self.refusal)
            peer.send(ended)
        elif not (self.refusal or self.sealed):
            message = Message(sender, frame, segment)
            message.is_item = frame.kind == FRAME_KIND_ITEM
            self.queue.append(message)
            if self.consumer and not message.is_item:
                self.consumer.wake()

    def try_put(self, peer: Peer, frame: Frame) -> bool:
        """Queue a small CALL from a known sender on any thread, or return False."""
        sender, consumer = self.senders.get(peer.id), self.consumer
        if sender is None or consumer is None or self.refusal or self.sealed:
            return False
        self.queue.append(Message(sender, frame, None))
        consumer.wake()
        return True

    def take(self) -> Message | None:
        """Return the next call to run, or None. The taker must `return_credit` for it."""
        while not self.sealed:
            try:
                message = self.queue.popleft()
            except IndexError:
                break
            sender, slot, sequence = message.sender, message.frame.slot, message.frame.sequence
            if message.is_item:
                sender.items[slot] = message
                continue
            if sequence <= sender.last_taken[slot]:
                continue
            sender.last_taken[slot] = sequence
            # An item with another number belongs to a send that was interrupted before its CALL.
            item = sender.items.pop(slot, None) if sender.items else None
            if item and item.frame.sequence == sequence:
                message.item = item
                message.cost += item.cost
            elif message.frame.has_item:  # Its sender died, and was forgotten, between the two.
                continue
            if message.call_id not in sender.cancelled:
                message.started = time.monotonic()
                return message
            sender.cancelled.discard(message.call_id)
            self.return_credit(message)
        return None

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
        if sender := self.senders.get(peer.id):
            sender.cancelled.add(call_id)  # First, in case `take` is at this very call.
            if call_id <= sender.last_taken.get(slot, 0):
                sender.cancelled.discard(call_id)
                if self.consumer:
                    self.consumer.cancel(sender, call_id)

    def seal(self) -> None:
        """Drop what is queued and all that comes later. Any thread may call."""
        self.sealed = True
        self.queue.clear()

    def close(self, failure: Failure) -> None:
        """Seal the mailbox, and tell everyone who ever sent here that no reply will come."""
        self.seal()
        for sender in self.senders.values():
            sender.peer.send(ended_frame(self.actor_mesh, failure))


def ended_frame(actor_mesh: int, failure: Failure) -> Frame:
    """Return the frame which tells a sender that an actor has ended."""
    return Frame(kind=FRAME_KIND_ENDED, actor_mesh=actor_mesh, failure=failure)
