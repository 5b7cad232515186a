"""How the coordinator asks a scheduler's client why a host is lost or draining."""

import asyncio

import pytest

from mesh_api.v1.allocation_pb2 import Placement
from mesh_api.v1.common_pb2 import Owner
from mesh_api.v1.host_pb2 import HostEvent
from mesh_server.coordinator import inquiries
from mesh_server.coordinator.draining import DrainingJob
from mesh_server.model.ids import CONTROLLER, LOCAL_HOST
from mesh_server.model.shape import Shape
from unit.test_coordinator_job import SilentHost, run


def new_job():
    """Return a job, its remote host, and that host's only proc."""
    job = DrainingJob("test", 0, pytest.fail)
    job.begin(SilentHost(LOCAL_HOST))
    host = job.add_host(SilentHost(job.next_host_id()))
    mesh = job.ownership.add_procs(Owner(proc=CONTROLLER.to_proto()), "far", Shape.unity())
    job.ownership.place(mesh, Placement(hosts=[host.id]))
    return job, host, mesh.members[0]


@pytest.mark.parametrize("ending", ["drained", "lost"])
def test_the_cause_that_was_given_as_a_host_began_to_drain_is_reported(ending):
    async def scenario():
        job, host, proc = new_job()
        with job.inquiries.informant_for([host.id]) as informant:
            job.on_host_event(host, HostEvent(draining=True))
            informant.answer(await informant.questions(), ["it was preempted"])
            while job.inquiries.can_ask(host.id):
                await asyncio.sleep(0)
            if ending == "drained":
                job.on_host_event(host, HostEvent(draining=True))
            else:
                job.lose_host(host, "was lost")
        assert proc.failure.casualties[0].summary.endswith("; it was preempted")

    run(scenario)


@pytest.mark.parametrize("trouble", ["silent", "gone"])
def test_a_loss_is_reported_even_if_no_answer_comes(trouble, monkeypatch):
    monkeypatch.setattr(inquiries, "ANSWER_SECONDS", 0.01 if trouble == "silent" else 3600)

    async def scenario():
        job, host, proc = new_job()
        with job.inquiries.informant_for([host.id]):
            job.lose_host(host, "was lost")
            assert proc.failure is None
            await (host.inquiry if trouble == "silent" else asyncio.sleep(0))
        await host.inquiry
        assert proc.failure.casualties[0].summary == "ended because its host was lost"

    run(scenario)
