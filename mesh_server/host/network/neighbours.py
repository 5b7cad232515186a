"""One host agent's links to the others of its job."""

import asyncio
from collections.abc import Callable
from typing import Any

from mesh_api.v1 import endpoints_pb2_grpc
from mesh_api.v1.endpoints_pb2 import DeliverRequest, DeliverResponse, Frame
from mesh_api.v1.host_pb2 import HostEvent, Neighbour, Unreachable
from mesh_server.model.ids import LOCAL_HOST
from mesh_server.transport.bulk.segments import Segment
from mesh_server.transport.grpc import tcp
from mesh_server.transport.grpc.link import Envelope, GrpcLink
from mesh_server.transport.grpc.resumable import Resumable
from mesh_server.transport.link import Link
from mesh_server.transport.tasks import ErrorHandler

Deliver = Callable[[Frame, Segment | None], None]


class _HostLink(GrpcLink):
    """A link to another host, over a `Resumable`. Frames go to `deliver`, and its end to `lost`."""

    def __init__(
        self,
        envelope: type[Envelope],
        deliver: Deliver,
        lost: Callable[[str], None],
        on_error: ErrorHandler,
    ) -> None:
        super().__init__(asyncio.get_running_loop(), envelope, on_error)
        self.receiver = self
        self.on_frame = deliver
        self.on_close = lost
        self.stream: Resumable | None = None

    def open(self, lease: float) -> Resumable:
        """Return the link's stream, whose lease starts with the first call.

        That lease is longer than the control stream's, so that a silent host is noticed first by
        the coordinator, which knows which of the two hosts is at fault.
        """
        self.stream = self.stream or Resumable(
            self, self._envelope, 1.25 * lease + 1, self.close, self._on_error
        )
        return self.stream

    def _release(self) -> None:
        super()._release()
        if self.stream:
            self.stream.close()


class Neighbours:
    """The links to other hosts, by host id. A link that is lost is reported as `Unreachable`.

    A host dials another when it first has a frame for it, but nobody dials the controller's host.
    A link that has ended stays in its place and drops frames: a host that returns has a new id.
    """

    def __init__(
        self,
        job: str,
        me: int,
        deliver: Deliver,
        report: Callable[[HostEvent], object],
        on_error: ErrorHandler,
    ) -> None:
        self._job = job
        self._me = me
        self._deliver = deliver
        self._report = report
        self._on_error = on_error
        self._sending: dict[int, _HostLink] = {}
        self._dialled: dict[int, _HostLink] = {}
        self._accepted: dict[int, _HostLink] = {}

    def link_to(self, host: int) -> Link:
        """Return the one link that frames for `host` take."""
        if host not in self._sending:
            if host == LOCAL_HOST:
                self._link(self._accepted, host)
            else:
                self._link(self._dialled, host)
                self._report(HostEvent(find_host=host))
        return self._sending[host]

    def connect(self, neighbour: Neighbour, lease: float) -> None:
        """Dial a host, or give it up if it comes without an address."""
        link, access = self._link(self._dialled, neighbour.host), neighbour.access
        if not access.address:
            self.drop(neighbour.host)
        elif link.stream is None and not link.closed:
            metadata = tcp.metadata(access, job=self._job, host=neighbour.host, from_=self._me)
            link.open(lease).dial(
                lambda: tcp.channel(access),
                lambda channel: endpoints_pb2_grpc.EndpointsStub(channel).Deliver(
                    metadata=metadata
                ),
            )

    async def serve(self, host: int, lease: float, requests: Any, write: Any) -> None:
        """Carry the link that `host` dialled over one more connection."""
        link = self._link(self._accepted, host)
        if not link.closed:
            await link.open(lease).carry(requests, write)

    def drop(self, host: int) -> None:
        """End the links to a host that has left the job, and refuse to make one later."""
        if host not in self._sending:
            self._link(self._dialled, host)
        for links in (self._dialled, self._accepted):
            if host in links:
                links[host].close("it is no longer part of the job")

    def close(self) -> None:
        """End every link."""
        for host in list(self._sending):
            self.drop(host)

    def _link(self, links: dict[int, _HostLink], host: int) -> _HostLink:
        if host not in links:

            def lost(reason: str) -> None:
                self._report(HostEvent(unreachable=Unreachable(host=host, reason=reason)))

            envelope = DeliverRequest if links is self._dialled else DeliverResponse
            links[host] = _HostLink(envelope, self._deliver, lost, self._on_error)
            self._sending.setdefault(host, links[host])
        return links[host]
