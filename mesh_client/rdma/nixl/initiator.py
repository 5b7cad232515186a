"""The other side: copies between local memory and a buffer that NIXL serves on another host.

Each copy has an agent to itself, so that it can end an unfinished operation by closing the agent.
The owner's host agent is told of its beginning and its end, which `drop()` waits for.
"""

import contextlib
import itertools
import math
import os
import time
from collections.abc import Iterator

from mesh_api.v1.memory_pb2 import OPERATION_BEGIN_RDMA, OPERATION_END_RDMA, ApplyRequest
from mesh_client.rdma.deadline import Deadline
from mesh_client.rdma.host_client import HostClient
from mesh_client.rdma.nixl.agent import Agent, NixlError, Stretch, extents_of, library
from mesh_client.rdma.nixl.exporter import Description
from mesh_client.rdma.remote_buffer import Copy
from mesh_server.model.errors import NotFoundError, UnreachableError
from mesh_server.model.limits import MIB
from mesh_server.transport.bulk import registrations
from mesh_server.transport.bulk.layout import HOST, Layout

_STEP = 32 * MIB
_MAX_IDLE_AGENTS = 2
_POLL_SECONDS = 0.0002
_CHECK_SECONDS = 0.5  # Between two questions whether the buffer and its host are still there.
# How long an operation under way may take to finish, after the timeout or the buffer's end.
_TIMEOUT_GRACE_SECONDS, _LOSS_GRACE_SECONDS = 1.0, 10.0

_idle_agents: list[Agent] = []

_Pair = tuple[Stretch, Stretch]


def copy_through_nixl(copy: Copy, host: HostClient, deadline: Deadline) -> None:
    """Do a copy. After an error it begins again, if the first attempt can do no harm by then."""
    library()
    copy.local.synchronize()
    nixl_copy = _NixlCopy(copy, host, deadline)
    description, may_repeat = nixl_copy.begin(), not copy.write
    while True:
        try:
            return nixl_copy.run(description)
        except NixlError as error:
            failed, description = description, nixl_copy.begin()
            if description.agent == failed.agent:  # So a write of the first attempt may yet land.
                if not may_repeat:
                    raise UnreachableError(str(error)) from None
                may_repeat = False


class _NixlCopy:
    """One copy, and what it has heard of its buffer."""

    def __init__(self, copy: Copy, host: HostClient, deadline: Deadline) -> None:
        self._copy = copy
        self._host = host
        self._deadline = deadline
        self._request = ApplyRequest(
            buffer=copy.remote.id, transfer_id=int.from_bytes(os.urandom(8))
        )
        self._check_at = math.inf
        self._problem: Exception | None = None
        """Why no further operation may begin."""
        self._give_up_at = deadline.time + _TIMEOUT_GRACE_SECONDS

    def begin(self) -> Description:
        """Have the transfer noted, again if need be. `NotFoundError` if the buffer has ended."""
        self._request.operation = OPERATION_BEGIN_RDMA
        if not (data := self._host.apply(self._request).data):
            raise registrations.ended_error()
        self._check_at = time.monotonic() + _CHECK_SECONDS
        return Description.unpack(data)

    def run(self, description: Description) -> None:
        """Copy all, and tell the owner's host once no operation is unfinished."""
        with _own_agent() as agent:
            agent.meet(description.agent, description.metadata)
            self._copy_steps(agent, description.agent, Layout.unpack(description.layout))
        self._request.operation = OPERATION_END_RDMA
        with contextlib.suppress(NotFoundError, TimeoutError):  # A drop then takes longer.
            self._host.apply(self._request)
        if self._problem:
            raise self._problem

    def _copy_steps(self, agent: Agent, peer: str, far: Layout) -> None:
        copy, is_staged = self._copy, not self._copy.local.has_long_runs
        staging = memoryview(bytearray(min(copy.size, _STEP) if is_staged else 0))
        near = Layout.of_view(staging) if is_staged else copy.local.layout
        agent.register(extents := extents_of(near))
        try:
            for offset, size in copy.spans(_STEP):
                if is_staged and copy.write:
                    copy.local.read(offset, staging[:size])
                pairs = _pair_up(
                    _stretches(near, 0 if is_staged else offset, size),
                    _stretches(far, offset, size),
                )
                for _, alike in itertools.groupby(pairs, _kinds):
                    if not self._may_go_on():
                        agent.deregister(extents)
                        return
                    self._wait(agent, agent.post(peer, list(alike), write=copy.write))
                if is_staged and not copy.write:
                    copy.local.write(offset, staging[:size])
            self._problem = None  # It came too late to matter.
            agent.deregister(extents)
        except BaseException:
            agent.close()  # Before the staging area is freed.
            raise

    def _wait(self, agent: Agent, request: int) -> None:
        while not agent.has_finished(request):
            if not self._may_go_on() and self._problem and time.monotonic() > self._give_up_at:
                raise self._problem
            time.sleep(_POLL_SECONDS)

    def _may_go_on(self) -> bool:
        try:
            if not self._problem:
                self._deadline.seconds_left()
                if time.monotonic() > self._check_at:
                    self.begin()
        except (NotFoundError, TimeoutError) as problem:
            self._problem = problem
            self._give_up_at = min(self._give_up_at, time.monotonic() + _LOSS_GRACE_SECONDS)
        return not self._problem


@contextlib.contextmanager
def _own_agent() -> Iterator[Agent]:
    """Lend the block an agent. After an exception it is closed, and touches no memory."""
    try:
        agent = _idle_agents.pop()
    except IndexError:
        agent = Agent()
    try:
        yield agent
    except BaseException:
        agent.close()
        raise
    if len(_idle_agents) < _MAX_IDLE_AGENTS:
        _idle_agents.append(agent)
    else:
        agent.close()


def _stretches(layout: Layout, offset: int, size: int) -> Iterator[Stretch]:
    for index, start, stop in layout.parts(offset, size):
        device = layout.piece(index).device
        while start < stop:
            runs, covered = layout.runs(offset, stop - start)
            yield from map(Stretch, runs[::2], runs[1::2], itertools.repeat(device))
            start, offset = start + covered, offset + covered


def _pair_up(nears: Iterator[Stretch], fars: Iterator[Stretch]) -> Iterator[_Pair]:
    """Cut two sequences with equally many bytes into pairs of equal size, as NIXL needs them."""
    there = left = far_device = 0
    for here, size, device in nears:
        while size:
            if not left:
                there, left, far_device = next(fars)
            common = min(size, left)
            yield Stretch(here, common, device), Stretch(there, common, far_device)
            here, size, there, left = here + common, size - common, there + common, left - common


def _kinds(pair: _Pair) -> tuple[bool, bool]:
    return pair[0].device == HOST, pair[1].device == HOST
