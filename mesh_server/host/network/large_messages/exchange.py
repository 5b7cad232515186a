"""Joins the origin's part and the receiver's to a host's links and bulk connections."""

import errno
from collections.abc import Callable

from mesh_api.v1 import endpoints_pb2 as frames
from mesh_api.v1.bulk_pb2 import PURPOSE_MESSAGES, SegmentPart, SegmentRequest
from mesh_api.v1.endpoints_pb2 import Frame
from mesh_server.host.network.bulk.connection import PATIENCE_SECONDS, BulkConnection
from mesh_server.host.network.bulk.handshake import HANDSHAKE_BYTES
from mesh_server.host.network.bulk.network import BulkNetwork
from mesh_server.host.network.held_frames import PendingSegment
from mesh_server.host.network.large_messages.fetches import Fetches
from mesh_server.host.network.large_messages.incoming import Incoming
from mesh_server.host.network.large_messages.offers import Offers
from mesh_server.model.errors import ProtocolError
from mesh_server.transport.bulk.segments import Segment
from mesh_server.transport.link import Link
from mesh_server.transport.tasks import ErrorHandler

Deliver = Callable[[Frame, Segment | PendingSegment | None], None]

_KEEPALIVE_SECONDS = 1.0


class SegmentExchange:
    """Sends and fetches the segments of one job on one host. Use it on the loop.

    Frames from other hosts enter at `on_frame`, and those that are for procs go on to `deliver`.
    """

    def __init__(
        self,
        host: int,
        bulk: BulkNetwork,
        link_to: Callable[[int], Link],
        deliver: Deliver,
        on_error: ErrorHandler,
    ) -> None:
        self._host = host
        self._deliver = deliver
        self.offers = Offers(host, link_to, may_relay=bulk.is_enabled)
        self._fetches = Fetches(host, bulk, link_to, on_error)
        bulk.register(PURPOSE_MESSAGES, self._serve)

    def on_frame(self, frame: Frame, segment: Segment | None) -> None:
        """Take a frame from another host. Raises `ProtocolError` if it is malformed."""
        if not frame.HasField("transfer"):
            self._deliver(frame, segment)
            return
        transfer, host = frame.transfer, frame.source_host
        match transfer.step:
            case frames.TRANSFER_STEP_OFFER:
                self._deliver(frame, self._fetches.on_offer(frame))
            case frames.TRANSFER_STEP_ASK:
                self.offers.on_ask(host, transfer)
            case frames.TRANSFER_STEP_CHUNK:
                self._fetches.on_chunk(host, transfer, frame.payload)
            case frames.TRANSFER_STEP_FETCHED:
                self.offers.on_fetched(host, transfer.id)
            case frames.TRANSFER_STEP_RELEASE:
                self._fetches.on_release((host, transfer.id))
            case _:
                raise ProtocolError("a transfer has no known step")

    def drop(self, host: int) -> None:
        """Give up the transfers to and from a host that has left the job."""
        self.offers.drop(host)
        self._fetches.drop(host)

    async def close(self) -> None:
        """Give up every transfer."""
        self.offers.close()
        await self._fetches.close()

    def _serve(self, connection: BulkConnection) -> None:
        """Send a segment to a host that asks for it, on the connection's thread."""
        request = connection.receive_message(SegmentRequest, HANDSHAKE_BYTES)
        if request.origin == self._host:
            if segment := self.offers.find(request.id):
                _send_part(connection, segment.map()[request.offset :])
                return
        elif incoming := self._fetches.find((request.origin, request.id), PATIENCE_SECONDS):
            _pass_on(connection, incoming, request.offset)
            return
        raise OSError(errno.ENOENT, "this host does not have the segment")


def _pass_on(connection: BulkConnection, incoming: Incoming, offset: int) -> None:
    """Send the bytes of a segment as they come.

    When a host stalls, only the next one in the chain should turn to another. So a host that can
    still do so itself keeps its own successor waiting, with empty parts.
    """
    idle_seconds = 0.0
    while offset < incoming.size:
        part = incoming.wait_for(offset, _KEEPALIVE_SECONDS)
        if part or (incoming.has_other_sources and not incoming.has_failed):
            _send_part(connection, part)
            offset, idle_seconds = offset + len(part), 0.0
            continue
        idle_seconds += _KEEPALIVE_SECONDS
        if incoming.has_failed or idle_seconds >= PATIENCE_SECONDS:
            raise OSError(errno.ENODATA, "this host is not getting the segment itself")


def _send_part(connection: BulkConnection, part: memoryview) -> None:
    connection.send_message(SegmentPart(size=len(part)))
    if part:
        connection.send([part])
