"""The messages that wait for one actor."""

import collections
import contextlib
import time
from typing import Protocol

from mesh_api.v1.agent_pb2 import Supervise
from mesh_api.v1.common_pb2 import Failure
from mesh_api.v1.endpoints_pb2 import FRAME_KIND_CREDIT, FRAME_KIND_ENDED, Frame
from mesh_server.agent.peers import Peer
from mesh_server.model.ids import ProcId
from mesh_server.model.limits import CREDIT_STEP, MESSAGE_OVERHEAD
from mesh_server.transport.bulk.segments import Segment

RECENT_CALLS = 32
"""How many CALLs a sender's signal handler may put in the middle of the send that it cuts into."""


class SenderState:
    """A proc that sends to this mailbox."""

    __slots__ = ("cancelled", "items", "items_cost", "last_taken", "peer", "recent", "taken")

    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        self.taken = 0
        """Credit that has not been returned yet."""
        self.recent = collections.deque([0], RECENT_CALLS + 1)
        """The sequence numbers of its latest CALLs, in the order that they came."""
        self.last_taken = 0
        self.cancelled: set[int] = set()
        self.items: dict[int, Message] = {}
        """Own arguments that wait for their CALL, by its sequence number."""
        self.items_cost = 0
        """Goes back with the next CALL, as an interrupted sender may never send the right one."""

    def claim_item(self, message: "Message") -> None:
        """Give a CALL its own arguments, and drop those that have waited too long for theirs."""
        message.item = self.items.pop(message.frame.sequence, None)
        message.cost += self.items_cost
        self.items_cost = 0
        self.items = {key: item for key, item in self.items.items() if key > self.recent[0]}


class Message:
    """One request to run an endpoint."""

    __slots__ = ("call_id", "cost", "customer", "frame", "item", "memory", "started")

    def __init__(self, customer: SenderState, frame: Frame, segment: Segment | None) -> None:
        self.customer = customer
        self.frame = frame
        self.call_id = frame.call_id
        self.cost = len(frame.payload) + frame.credit + MESSAGE_OVERHEAD
        self.memory: memoryview | None = None
        self.item: Message | None = None
        """Has this rank's own arguments."""
        self.started = 0.0
        """When it left the mailbox, by `time.monotonic`."""
        if segment:
            self.cost += segment.size
            with contextlib.suppress(OSError):  # Decoding then fails, and only this call with it.
                self.memory = segment.map()


class MailboxConsumer(Protocol):
    """Runs an actor. Called on the I/O loop, so each method only passes the word on."""

    def wake(self) -> None:
        """The mailbox is no longer empty, or is being drained."""

    def supervise(self, command: Supervise) -> None:
        """Something that the actor owns has failed."""

    def cancel(self, customer: SenderState, call_id: int) -> None:
        """Cancel this call if it is running and can be."""

    def running(self) -> list[Message]:
        """Return the messages that the actor is working on."""

    def clean_up(self) -> None:
        """Give up the remaining work, run the cleanup and report `ended`."""


class Mailbox:
    """The I/O loop puts messages in, and the actor's thread takes them out.

    It exists from the first message for the actor, which may come before the actor does.
    """

    def __init__(self, actor_mesh: int, rank: int) -> None:
        self.actor_mesh = actor_mesh
        self.rank = rank
        self.resident: MailboxConsumer | None = None
        self.queue: collections.deque[Message] = collections.deque()
        self.refusal: Failure | None = None
        """Set once the actor is stopping: nothing more comes in."""
        self.sealed = False
        """Set once the actor will take nothing more out."""
        self.customers: dict[ProcId, SenderState] = {}

    def put(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        """Queue a CALL."""
        customer = self.customers.get(peer.id) or self._enrol(peer)
        if self.refusal or self.sealed:
            self._refuse(peer, frame)
            return
        sequence, recent = frame.sequence, customer.recent
        if sequence <= recent[-1] and sequence in recent:  # An interrupted sender sent it again.
            return
        recent.append(sequence)
        message = Message(customer, frame, segment)
        if customer.items:
            customer.claim_item(message)
        self.queue.append(message)
        if len(self.queue) == 1 and self.resident:  # With more, it is still busy taking them.
            self.resident.wake()

    def put_item(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        """Keep this rank's own arguments for the CALL that follows."""
        customer = self.customers.get(peer.id) or self._enrol(peer)
        customer.items[frame.sequence] = item = Message(customer, frame, segment)
        customer.items_cost += item.cost

    def take(self) -> Message | None:
        """Return the next message that still matters. The taker must `repay` it."""
        while not self.sealed:
            try:
                message = self.queue.popleft()
            except IndexError:
                break
            customer = message.customer
            customer.last_taken = message.call_id or customer.last_taken
            if message.call_id not in customer.cancelled:
                message.started = time.monotonic()
                return message
            customer.cancelled.discard(message.call_id)
            self.repay(message)
        return None

    def repay(self, message: Message) -> None:
        """Give a message's credit back to its sender."""
        customer = message.customer
        customer.taken += message.cost
        if customer.taken >= CREDIT_STEP:
            credit, customer.taken = customer.taken, 0
            customer.peer.send(
                Frame(kind=FRAME_KIND_CREDIT, actor_mesh=self.actor_mesh, credit=credit)
            )

    def cancel(self, peer: Peer, call_id: int) -> None:
        """Drop a queued call, or cancel a running one."""
        if customer := self.customers.get(peer.id):
            customer.cancelled.add(call_id)  # First, in case `take` is at this very call.
            if call_id <= customer.last_taken:
                customer.cancelled.discard(call_id)
                if self.resident:
                    self.resident.cancel(customer, call_id)

    def seal(self) -> None:
        """Drop what is queued and all that comes later. Any thread may call."""
        self.sealed = True
        self.queue.clear()

    def condemn(self, failure: Failure) -> None:
        """Tell everyone who ever sent here that no answer will come."""
        self.seal()
        for customer in self.customers.values():
            customer.peer.send(farewell(self.actor_mesh, failure))

    def _enrol(self, peer: Peer) -> SenderState:
        self.customers[peer.id] = customer = SenderState(peer)
        return customer

    def _refuse(self, peer: Peer, frame: Frame) -> None:
        if frame.call_id and self.refusal:
            ended = Frame(kind=FRAME_KIND_ENDED, call_id=frame.call_id, rank=self.rank)
            ended.failure.CopyFrom(self.refusal)
            peer.send(ended)


def farewell(actor_mesh: int, failure: Failure) -> Frame:
    """Return the frame which says that an actor has ended."""
    return Frame(kind=FRAME_KIND_ENDED, actor_mesh=actor_mesh, failure=failure)
