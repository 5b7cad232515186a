"""The bulk connections of several hosts in one process, with a stand-in for the coordinator."""

import asyncio
import contextlib

from mesh_api.v1.host_pb2 import Neighbour
from mesh_server.host.network.bulk.listener import BulkListener
from mesh_server.host.network.bulk.network import BulkNetwork
from mesh_server.model.address import Address
from mesh_server.transport.grpc.credentials import access_to
from mesh_server.transport.tasks import Tasks

JOB = "job"


class BulkHost:
    """Host 0 has no port. The others' gRPC address is that of their bulk port."""

    def __init__(self, number, hosts, credentials, on_error):
        self.number, self.port, self.listener = number, 0, None
        self.tasks = Tasks(on_error)
        self.bulk = BulkNetwork(JOB, number, self._on_event, on_error, is_enabled=True)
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
        await self.bulk.close()
        await self.tasks.close()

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


@contextlib.asynccontextmanager
async def bulk_hosts(count, credentials=None):
    """Give `count` hosts, and fail if any of them meets a bug."""
    hosts, errors = [], []
    hosts += [BulkHost(number, hosts, credentials, errors.append) for number in range(count)]
    try:
        yield hosts
    finally:
        await asyncio.gather(*(host.close() for host in hosts))
    assert not errors
