"""Any request for a buffer on a bulk connection is served, refused or hung up on, and no more."""

import asyncio
import contextlib
import math
import struct

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mesh_api.v1.bulk_pb2 import PURPOSE_BUFFERS
from mesh_api.v1.memory_pb2 import (
    OPERATION_READ,
    OPERATION_WRITE,
    ApplyRequest,
    BufferId,
    BulkOutcome,
    Operation,
)
from mesh_client.rdma.local_memory import LocalMemory
from mesh_client.rdma.regions import contiguous_region
from mesh_server.host.buffers.chunks import MAX_BULK_STEP
from mesh_server.host.buffers.owned import OwnedBuffers
from mesh_server.model.ids import ProcId
from mesh_server.model.job_directory import JobDirectory
from mesh_server.transport.bulk.registrations import RegistrationFile
from support import WAIT
from support.bulk_hosts import JOB, bulk_hosts
from support.fuzzing import fuzz

SIZE, GUARD = 40, 8


class Owner:
    """A buffer of two pieces on host 1, with bytes around each that no request may reach."""

    def __init__(self, runner, directory):
        self._runner = runner
        self._stack = contextlib.AsyncExitStack()
        self.memory = bytearray(range(SIZE + 3 * GUARD))
        view, half = memoryview(self.memory), SIZE // 2
        self.pieces = [view[GUARD : GUARD + half], view[2 * GUARD + half : -GUARD]]
        self._job_dir = JobDirectory(JOB, directory, True)
        self.file = RegistrationFile(self._job_dir, 1, ProcId(1, 0, 0))
        layout = LocalMemory(list(map(contiguous_region, self.pieces))).layout
        self.file.publish(layout, writable=True, is_on_host=True)
        runner.run(self._start())

    async def _start(self):
        self._asker, host = await self._stack.enter_async_context(bulk_hosts(2))
        OwnedBuffers(self._job_dir, host.bulk, host.tasks)

    def ask(self, talk):
        """Return `talk(connection)`, or None if the host hangs up."""

        def work():
            with self._asker.bulk.request(1, PURPOSE_BUFFERS) as connection:
                connection.patience = WAIT
                return talk(connection)

        with contextlib.suppress(ConnectionError):
            return self._runner.run(self._wait(work))

    async def _wait(self, work):
        return await self._asker.bulk.run(work)

    def contents(self):
        return b"".join(self.pieces)

    def guards(self):
        return self.memory[:GUARD], self.memory[GUARD + SIZE // 2 :][:GUARD], self.memory[-GUARD:]

    def close(self):
        self._runner.run(self._stack.aclose())


@pytest.fixture(scope="module")
def owner(tmp_path_factory):
    with (
        asyncio.Runner() as runner,
        contextlib.closing(Owner(runner, tmp_path_factory.mktemp("job"))) as made,
    ):
        yield made


def exchange(request, data):
    def talk(connection):
        connection.send_message(request)
        if request.operation == OPERATION_WRITE:
            connection.send([data])
        code = connection.receive_message(BulkOutcome).code
        found = bytearray(0 if code or request.operation == OPERATION_WRITE else request.size)
        connection.receive_into([found])
        return code, found

    return talk


numbers = st.integers(0, SIZE + 2) | st.sampled_from([MAX_BULK_STEP + 1, 2**63, 2**64 - 1])
operations = st.sampled_from([*Operation.values(), 99, *[OPERATION_READ, OPERATION_WRITE] * 4])
expiries = st.sampled_from([0, math.nan, *[math.inf] * 4])
keys = st.sampled_from([None, None, None, None, b"", b"../" * 5 + b".", bytes(16)])


@fuzz(300)
@given(operations, numbers, numbers, expiries, keys)
@example(OPERATION_WRITE, 15, 10, math.inf, None)
@example(OPERATION_READ, 15, 10, 0, None)
def test_a_request_copies_exactly_its_range_or_nothing(owner, operation, offset, size, expiry, key):
    old, guards, name = owner.contents(), owner.guards(), owner.file.name
    request = ApplyRequest(
        buffer=name if key is None else BufferId(host=1, proc=name.proc, key=key),
        operation=operation,
        offset=offset,
        size=size,
        expiry=expiry,
    )
    data = bytes((old[0] + at + 1) % 256 for at in range(size if size <= MAX_BULK_STEP else 0))
    answer = owner.ask(exchange(request, data))
    is_inside, expected = key is None and offset + size <= SIZE, old
    if size > MAX_BULK_STEP or operation not in (OPERATION_READ, OPERATION_WRITE):
        assert answer is None
    elif is_inside and operation == OPERATION_READ:
        assert answer == (0, old[offset : offset + size])
    elif is_inside and expiry == math.inf:
        assert answer == (0, b"")
        expected = old[:offset] + data + old[offset + size :]
    else:
        assert answer[0]
    assert (owner.contents(), owner.guards()) == (expected, guards)


@fuzz(100)
@given(st.binary(max_size=40), st.booleans())
def test_garbage_ends_only_its_connection(owner, garbage, is_framed):
    def talk(connection):
        connection.send([struct.pack("!I", len(garbage)) * is_framed, garbage])
        raise ConnectionAbortedError

    old = owner.contents()
    owner.ask(talk)
    request = ApplyRequest(buffer=owner.file.name, operation=OPERATION_READ, size=SIZE)
    assert owner.ask(exchange(request, b"")) == (0, old)
