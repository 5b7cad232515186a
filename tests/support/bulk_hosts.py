"""Several hosts in one process: real bulk connections, and stand-ins for links and coordinator."""

import asyncio
import collections
import contextlib
import threading
from unittest import mock

from mesh_api.v1.endpoints_pb2 import Frame
from mesh_api.v1.host_pb2 import Neighbour
from mesh_server.host.network.bulk.listener import BulkListener
from mesh_server.host.network.bulk.network import BulkNetwork
from mesh_server.host.network.large_messages.exchange import SegmentExchange
from mesh_server.model.address import Address
from mesh_server.transport.grpc import tcp
from mesh_server.transport.grpc.credentials import access_to
from mesh_server.transport.tasks import Tasks, own_callbacks
from support import eventually

JOB = "job"


class _Link:
    """Carries frames to the host `other`, and counts their bytes."""

    def __init__(self):
        self.closed, self.size = False, 0

    def send(self, frame):
        if not self.closed:
            self.size += len(frame)
            deliver = self.other.exchange.on_frame
            asyncio.get_running_loop().call_soon(deliver, Frame.FromString(frame), None)


class BulkHost:
    """Host 0 has no bulk port, and none has a gRPC port."""

    def __init__(self, number, hosts, credentials, on_error):
        self.number, self.port, self.listener = number, 0, None
        self.tasks = Tasks(on_error)
        self.bulk = BulkNetwork(JOB, number, self._on_event, on_error, is_enabled=True)
        self.delivered = asyncio.Queue()
        """The frames from other hosts, each with its `PendingSegment`."""
        self.links = collections.defaultdict(_Link)
        self.exchange = SegmentExchange(
            number,
            self.bulk,
            self._link_to,
            lambda *arrival: self.delivered.put_nowait(arrival),
            on_error,
        )
        self._hosts, self._credentials = hosts, credentials
        if number:
            self.listener = BulkListener(
                Address("127.0.0.1", 0),
                credentials,
                lambda *session: self.bulk if session == (JOB, number) else None,
                on_error,
                owner_only=credentials is None,
            )
            self.port = self.listener.port

    async def close(self):
        if self.listener:
            self.listener.close()
        await self.exchange.close()
        await self.bulk.close()
        await self.tasks.close()

    def drop(self, host):
        self.links[host].closed = True
        self.bulk.set_neighbour(Neighbour(host=host))
        self.exchange.drop(host)

    def _link_to(self, host):
        self.links[host].other = self._hosts[host]
        return self.links[host]

    def _on_event(self, event):
        if event.HasField("find_bulk_port"):
            other = self._hosts[event.find_bulk_port]
            access = access_to(Address("127.0.0.1", other.port), self._credentials)
            self.bulk.set_neighbour(
                Neighbour(host=other.number, access=access, bulk_port=other.port)
            )
        elif event.bulk_wanted:
            self.tasks.start(self._be_dialled())

    async def _be_dialled(self):
        self.bulk.on_dialled(has_worked=await self._hosts[0].bulk.dial_for(self.number))


def _bulk_threads():
    return {each for each in threading.enumerate() if each.name == "mesh-bulk"}


@contextlib.asynccontextmanager
async def bulk_hosts(count, credentials=None):
    """Give `count` hosts, and fail if any of them meets a bug or leaves a thread."""
    hosts, errors, before = [], [], _bulk_threads()
    own_callbacks(errors.append)
    hosts += [BulkHost(number, hosts, credentials, errors.append) for number in range(count)]
    with mock.patch.object(tcp, "answers", mock.AsyncMock(return_value=False)):
        try:
            yield hosts
        finally:
            await asyncio.gather(*(host.close() for host in hosts))
    # They hold sockets and shared memory, which later tests count.
    await asyncio.to_thread(eventually, lambda: _bulk_threads() <= before)
    assert not errors
