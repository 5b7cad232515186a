"""What a host agent makes of hosts that do not answer."""

import asyncio

from mesh_server.host.neighbours import Neighbours
from mesh_server.model.ids import LOCAL_HOST
from support import WAIT


def test_a_frame_for_a_host_that_was_dropped_before_any_link_holds_up_no_stop():
    async def send_late():
        neighbours, delivered = Neighbours("job", LOCAL_HOST, print, [].append), asyncio.Event()
        neighbours.drop(7)
        neighbours.link_to(7).send(b"")
        neighbours.link_to(7).when_delivered(delivered.set)
        return await asyncio.wait_for(delivered.wait(), WAIT)

    assert asyncio.run(send_late())
