"""One host agent's links to the others of its job."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

from mesh_api.v1 import endpoints_pb2_grpc
from mesh_api.v1.endpoints_pb2 import DeliverRequest, DeliverResponse, Frame
from mesh_api.v1.host_pb2 import HostEvent, Neighbour, Unreachable
from mesh_server.model.ids import LOCAL_HOST
from mesh_server.transport.bulk.segments import Segment
from mesh_server.transport.grpc import tcp
from mesh_server.transport.grpc.host_lease import PROBE_SECONDS, link_lease
from mesh_server.transport.grpc.link import Envelope, GrpcLink
from mesh_server.transport.grpc.resumable import Resumable
from mesh_server.transport.link import Link
from mesh_server.transport.tasks import ErrorHandler, Tasks

Deliver = Callable[[Frame, Segment | None], None]


class _HostLink(GrpcLink):
    """A link to another host, over a `Resumable`. Frames go to `deliver`.

    Its end is reported, and so is a silence. Only the coordinator can tell which host a silence is
    to be blamed on, so the link keeps trying until it is told to drop the other.
    """

    def __init__(
        self,
        host: int,
        envelope: type[Envelope],
        deliver: Deliver,
        report: Callable[[HostEvent], object],
        on_error: ErrorHandler,
    ) -> None:
        super().__init__(asyncio.get_running_loop(), envelope, on_error)
        self._host = host
        self._report = report
        self.receiver = self
        self.on_frame = deliver
        self.stream: Resumable | None = None

    def open(self, lease: float, on_silence: Callable[[str | None], None]) -> Resumable:
        """Return the link's stream, whose lease starts with the first call."""
        self.stream = self.stream or Resumable(
            self, self._envelope, link_lease(lease), self.close, self._on_error, on_silence
        )
        return self.stream

    def on_close(self, reason: str) -> None:
        """Report the link's end."""
        self._report(HostEvent(unreachable=Unreachable(host=self._host, reason=reason)))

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
        self._silent: dict[int, set[_HostLink]] = {}
        self._tasks = Tasks(on_error)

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
        """Dial or probe a host, or give it up if it comes without an address."""
        if neighbour.probe:
            self._tasks.start(self._probe(neighbour))
            return
        link, access = self._link(self._dialled, neighbour.host), neighbour.access
        if not access.address:
            self.drop(neighbour.host)
        elif link.stream is None and not link.closed:
            metadata = tcp.metadata(access, job=self._job, host=neighbour.host, from_=self._me)
            link.open(lease, functools.partial(self._on_silence, neighbour.host, link)).dial(
                functools.partial(tcp.channel, access),
                lambda channel: endpoints_pb2_grpc.EndpointsStub(channel).Deliver(
                    metadata=metadata
                ),
                metadata,
            )

    async def serve(self, host: int, lease: float, requests: Any, write: Any) -> None:
        """Carry the link that `host` dialled over one more connection."""
        link = self._link(self._accepted, host)
        if not link.closed:
            stream = link.open(lease, functools.partial(self._on_silence, host, link))
            await stream.carry(requests, write)

    def drop(self, host: int) -> None:
        """End the links to a host that has left the job, and refuse to make one later."""
        self._silent.pop(host, None)
        if host not in self._sending:
            self._link(self._dialled, host)
        for links in (self._dialled, self._accepted):
            if host in links:
                links[host].close("it is no longer part of the job")

    def close(self) -> None:
        """End every link."""
        for host in list(self._sending):
            self.drop(host)

    async def _probe(self, neighbour: Neighbour) -> None:
        if not await tcp.answers(neighbour.access, PROBE_SECONDS):
            self._report(HostEvent(probe_failed=neighbour.host))

    def _on_silence(self, host: int, link: _HostLink, reason: str | None) -> None:
        """Report that a link has fallen silent, or that all those to `host` work again."""
        silent = self._silent.setdefault(host, set())
        if reason is not None:
            silent.add(link)
            self._report(HostEvent(silent=Unreachable(host=host, reason=reason)))
            return
        silent.discard(link)
        if not silent:
            self._report(HostEvent(heard=host))

    def _link(self, links: dict[int, _HostLink], host: int) -> _HostLink:
        if host not in links:
            envelope = DeliverRequest if links is self._dialled else DeliverResponse
            links[host] = _HostLink(host, envelope, self._deliver, self._report, self._on_error)
            self._sending.setdefault(host, links[host])
        return links[host]
