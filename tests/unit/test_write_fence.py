"""An attempt at a write that was given up never lands after the one that replaced it."""

import pytest

from mesh_api.v1.memory_pb2 import OPERATION_WRITE, ApplyRequest
from mesh_server.host.buffers.write_fence import WriteFence
from mesh_server.model.errors import RefusedError, UnreachableError


def attempt(fence, number, write=7):
    request = ApplyRequest(operation=OPERATION_WRITE, transfer_id=write, attempt=number)
    return fence.admitted(request)


def test_an_earlier_attempt_is_refused_but_not_another_write():
    fence = WriteFence()
    for number in 0, 0, 2, 2:
        with attempt(fence, number), attempt(fence, 0, write=8):
            pass
    for number in 0, 1:
        with pytest.raises(RefusedError), attempt(fence, number):
            pass


def test_a_later_attempt_waits_for_the_chunk_under_way_and_stops_the_next():
    fence = WriteFence()
    with attempt(fence, 0), pytest.raises(UnreachableError), attempt(fence, 1):
        pass
    with pytest.raises(RefusedError), attempt(fence, 0):
        pass
    with attempt(fence, 2):
        pass
