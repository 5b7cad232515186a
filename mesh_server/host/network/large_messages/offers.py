"""The origin's part: it offers segments, and keeps each until every host has fetched it."""

import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from mesh_api.v1 import endpoints_pb2 as frames
from mesh_api.v1.endpoints_pb2 import Frame, Transfer
from mesh_server.model.countdown import Callback, when_all
from mesh_server.model.errors import ProtocolError
from mesh_server.model.ids import LOCAL_HOST, ProcId
from mesh_server.model.limits import CHUNK, MIB
from mesh_server.transport.bulk.segments import Segment
from mesh_server.transport.link import Link

_BYTES_PER_HOP = MIB  # A hop adds about the time that a fast link takes for this much.
_MOST_RELAYS = 3


def plan_relays(hosts: Sequence[int], size: int) -> dict[int, list[int]]:
    """Return for each host the others to fetch from, nearest first, before it asks the origin.

    In a chain, each host sends one copy, which takes the least time unless the hops add up to more
    than that copy. Then they form a binary tree. The script's machine comes last in either, since
    it is the likeliest to have a slow link.
    """
    order = sorted(hosts, key=lambda host: (host == LOCAL_HOST, host))
    children = 1 if size >= len(order) * _BYTES_PER_HOP else 2
    relays: dict[int, list[int]] = {host: [] for host in order[:1]}
    for index, host in enumerate(order[1:]):
        parent = order[index // children]
        relays[host] = [parent, *relays[parent]][:_MOST_RELAYS]
    return relays


@dataclass
class _Offer:
    segment: Segment
    sender: ProcId
    relays: set[int]
    """The hosts that keep their copy for others."""
    waiting: set[int]
    """The hosts that have not fetched it."""
    on_fetched: list[Callback] = field(default_factory=list)


class Offers:
    """The segments that this host's procs have sent to other hosts. But for `find`, on the loop.

    With `may_relay`, the receivers of one message fetch it from each other.
    """

    def __init__(self, host: int, link_to: Callable[[int], Link], *, may_relay: bool) -> None:
        self._host = host
        self._link_to = link_to
        self._may_relay = may_relay
        self._ids = itertools.count(1)
        self._offers: dict[int, _Offer] = {}

    def send(self, hosts: Sequence[int], frame: Frame, segment: Segment) -> None:
        """Send a frame to each of `hosts`, with an offer in place of its segment."""
        if not (live := {host for host in hosts if not self._link_to(host).closed}):
            return
        plan = plan_relays(list(live), segment.size) if self._may_relay else {}
        relays = set(itertools.chain.from_iterable(plan.values()))
        number = next(self._ids)
        self._offers[number] = _Offer(segment, ProcId.from_proto(frame.source), relays, live)
        frame.ClearField("segment_size")
        encoded = frame.SerializeToString()
        for host in live:
            offer = Transfer(
                step=frames.TRANSFER_STEP_OFFER,
                id=number,
                size=segment.size,
                relays=plan.get(host),
                keep=host in relays,
            )
            self._link_to(host).send(encoded + Frame(transfer=offer).SerializeToString())

    def find(self, number: int) -> Segment | None:
        """Return the segment of an offer that is still open. Any thread may call."""
        offer = self._offers.get(number)
        return offer.segment if offer else None

    def when_fetched(self, sender: ProcId, then: Callback) -> None:
        """Call `then` once all that `sender` has offered so far is fetched, or never will be."""
        offers = [offer for offer in self._offers.values() if offer.sender == sender]
        when_all([offer.on_fetched.append for offer in offers], then)

    def on_ask(self, host: int, ask: Transfer) -> None:
        """Send a chunk over the link."""
        if segment := self.find(ask.id):
            if not 0 < ask.size <= min(CHUNK, segment.size - ask.offset):
                raise ProtocolError("a chunk was asked for that its segment does not have")
            chunk = Transfer(step=frames.TRANSFER_STEP_CHUNK, id=ask.id, offset=ask.offset)
            self._tell(host, chunk, os.pread(segment.fd, ask.size, ask.offset))

    def on_fetched(self, host: int, number: int) -> None:
        """Note that a host needs no more of a segment, and let the segment go if none does."""
        if (offer := self._offers.get(number)) is None:
            return
        offer.waiting.discard(host)
        if not offer.waiting:
            del self._offers[number]
            for relay in offer.relays:
                self._tell(relay, Transfer(step=frames.TRANSFER_STEP_RELEASE, id=number))
            for callback in offer.on_fetched:
                callback()

    def drop(self, host: int) -> None:
        """Wait no longer for a host that has left the job."""
        for number in list(self._offers):
            self.on_fetched(host, number)

    def close(self) -> None:
        """Let every segment go."""
        self._offers.clear()

    def _tell(self, host: int, step: Transfer, payload: bytes = b"") -> None:
        frame = Frame(source_host=self._host, transfer=step, payload=payload)
        self._link_to(host).send(frame.SerializeToString())
