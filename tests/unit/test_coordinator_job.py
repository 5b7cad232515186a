"""A coordinator's `Job` and services in this process, with hosts that only record commands."""

import asyncio

import grpc
import pytest

from mesh_api.v1.agent_pb2 import ProcEvent
from mesh_api.v1.allocation_pb2 import Placement
from mesh_api.v1.common_pb2 import Owner
from mesh_api.v1.debugger_pb2 import DebugEvent, DebuggerAttachRequest, Pause, Prompt
from mesh_api.v1.host_pb2 import HostEvent
from mesh_api.v1.logs_pb2 import FlushRequest
from mesh_server.agent.routes import MeshView
from mesh_server.coordinator.hosts import Host
from mesh_server.coordinator.job import Job
from mesh_server.coordinator.services.debugger import DebuggerService
from mesh_server.coordinator.services.logs import LogsService
from mesh_server.model.ids import CONTROLLER, LOCAL_HOST
from mesh_server.model.shape import Shape
from support import WAIT


class SilentHost(Host):
    def __init__(self, host_id):
        super().__init__(host_id, f"host{host_id}", "127.0.0.1")
        self.commands = asyncio.Queue()

    def send(self, command):
        self.commands.put_nowait(command)

    async def receive(self, kind):
        while not (command := await self.commands.get()).HasField(kind):
            pass
        return getattr(command, kind)


def new_job():
    """Return a job, its remote host, and the queue of the errors that reach its handler."""
    errors = asyncio.Queue()
    job = Job("test", 0, errors.put_nowait)
    job.begin(SilentHost(LOCAL_HOST))
    return job, job.add_host(SilentHost(job.next_host_id())), errors


def run(scenario):
    asyncio.run(asyncio.wait_for(scenario(), WAIT))


def test_flush_stops_waiting_for_a_host_that_is_lost():
    async def scenario():
        job, remote, _ = new_job()
        logs = LogsService(job)
        mesh = job.ownership.add_procs(Owner(proc=CONTROLLER.to_proto()), "far", Shape.unity())
        job.ownership.place(mesh, Placement(hosts=[remote.id]))
        await logs.Flush(FlushRequest(), None)  # Both hosts are asked, and neither is waited for.
        job.on_host_event(remote, HostEvent(output_flushed=True))
        await remote.receive("flush_output")

        flushing = asyncio.create_task(logs.Flush(FlushRequest(timeout_seconds=3600), None))
        await remote.receive("flush_output")
        assert not flushing.done()
        job.lose_host(remote, "was lost")
        await flushing

    run(scenario)


def test_hosts_and_senders_agree_on_the_host_of_each_rank():
    async def scenario():
        job, remote, _ = new_job()
        local, shape = job.hosts[LOCAL_HOST], Shape.from_sizes({"hosts": 3, "gpus": 2})
        mesh = job.ownership.add_procs(Owner(proc=CONTROLLER.to_proto()), "spread", shape)
        job.ownership.place(mesh, Placement(hosts=[remote.id, local.id, remote.id]))
        job.on_host_event(
            local, HostEvent(proc=CONTROLLER.to_proto(), said=ProcEvent(watch=mesh.id))
        )
        while not (command := (await local.receive("tell")).command).HasField("view"):
            pass
        senders_table = MeshView(mesh.id).updated(command.view).table
        assert senders_table.host_of(2) == senders_table.host_of(3) == local.id
        remote_ranks = [rank for rank in range(6) if senders_table.host_of(rank) == remote.id]
        assert (await remote.receive("expect")).ranks == remote_ranks == [0, 1, 4, 5]

    run(scenario)


def test_a_bug_in_a_timer_reaches_the_error_handler():
    async def scenario():
        job, _, errors = new_job()
        job.clock.call_later(0, lambda: 1 / 0)
        assert isinstance(await errors.get(), ZeroDivisionError)

    run(scenario)


def test_a_bug_in_a_release_reaches_the_error_handler_after_the_caller_has_gone():
    async def scenario():
        job, remote, errors = new_job()

        async def leave(shutdown):
            caller.cancel()
            await asyncio.wait([caller])
            raise ZeroDivisionError

        remote.leave = leave
        caller = asyncio.create_task(job.release_hosts([remote.id], shutdown=False))
        assert isinstance(await errors.get(), ZeroDivisionError)

    run(scenario)


def test_an_error_in_reading_debugger_requests_fails_the_call():
    class Context:
        async def write(self, response):
            pass

        async def abort(self, code, details, *_):
            raise grpc.aio.AbortError(code, details)

    async def requests():
        yield DebuggerAttachRequest(actor="paused")
        raise ZeroDivisionError

    async def scenario():
        job, _, _ = new_job()
        event = DebugEvent(session=1, prompt=Prompt(pause=Pause(actor="paused")))
        job.debug_sessions.on_event("a proc", event)
        with pytest.raises(grpc.aio.AbortError, match=r"INTERNAL.*ZeroDivisionError"):
            await DebuggerService(job).Attach(requests(), Context())

    run(scenario)
