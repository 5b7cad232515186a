"""Which frames wait for a large message that is still arriving, and which pass it."""

from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mesh_api.v1 import endpoints_pb2 as frames
from mesh_api.v1.common_pb2 import ProcId
from mesh_api.v1.endpoints_pb2 import Frame
from mesh_server.host.network.held_frames import HeldFrames, PendingSegment
from support.fuzzing import fuzz

SEGMENT = Mock()


class Proc:
    def __init__(self):
        self.got = []

    def send(self, encoded, segment):
        self.got.append((Frame.FromString(encoded), segment))


def frame(kind, **fields):
    return Frame(kind=getattr(frames, f"FRAME_KIND_{kind}"), **fields)


def send(held, proc, message, segment=None):
    held.send(proc, message, message.SerializeToString(), segment)


CALL = frame("CALL", actor_mesh=1, call_id=5, segment_size=9)
REPLY = frame("RESULT", call_id=5, segment_size=9)


@pytest.mark.parametrize(
    ("large", "later", "waits"),
    [
        (CALL, frame("CALL", actor_mesh=1), True),
        (CALL, frame("ITEM", actor_mesh=1), True),
        (CALL, frame("CANCEL", actor_mesh=1, call_id=5), True),
        (CALL, frame("PING", call_id=6), True),
        (CALL, frame("CALL", actor_mesh=2), False),
        (CALL, frame("CALL", actor_mesh=1, source=ProcId(rank=1)), False),
        (CALL, frame("RESULT", call_id=5), False),
        (REPLY, frame("RESULT", call_id=5), True),
        (REPLY, frame("ENDED", call_id=5), True),
        (REPLY, frame("ENDED", actor_mesh=3), True),
        (REPLY, frame("ASK_ROOM", call_id=8, port=5), True),
        (REPLY, frame("RESULT", call_id=6), False),
        (REPLY, frame("ENDED", call_id=6), False),
        (REPLY, frame("CREDIT", actor_mesh=3), False),
    ],
)
def test_only_what_must_follow_a_large_message_waits_for_it(large, later, waits):
    held, proc, other, pending = HeldFrames(), Proc(), Proc(), PendingSegment()
    send(held, proc, large, pending)
    send(held, proc, later)
    send(held, other, later)
    assert other.got == [(later, None)]
    pending.settle(SEGMENT)
    assert proc.got == [(large, SEGMENT), (later, None)][:: 1 if waits else -1]


def test_a_message_that_found_no_memory_comes_without_its_segment_and_in_its_place():
    held, proc, pending = HeldFrames(), Proc(), PendingSegment()
    send(held, proc, CALL, pending)
    send(held, proc, after := frame("CALL", actor_mesh=1))
    pending.settle(None)
    assert proc.got == [(frame("CALL", actor_mesh=1, call_id=5, credit=9), None), (after, None)]


def test_nothing_follows_a_message_that_was_abandoned():
    held, proc, pending = HeldFrames(), Proc(), PendingSegment()
    send(held, proc, CALL, pending)
    send(held, proc, frame("CALL", actor_mesh=1))
    pending.settle(None, is_abandoned=True)
    send(held, proc, frame("CALL", actor_mesh=1))
    send(held, proc, elsewhere := frame("CALL", actor_mesh=1, source_host=2))
    assert proc.got == [(elsewhere, None)]


@fuzz(150)
@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), max_size=12), st.randoms())
def test_in_whatever_order_segments_come_each_actor_gets_its_messages_in_order(messages, chance):
    """Actor 0 stands for a ping."""
    held, proc, pending = HeldFrames(), Proc(), []
    for number, (actor, is_large) in enumerate(messages):
        segment = PendingSegment() if is_large and actor else None
        message = frame("CALL" if actor else "PING", actor_mesh=actor, sequence=number)
        send(held, proc, message, segment)
        pending += [segment] if segment else []
        chance.shuffle(pending)
        while pending and chance.random() < 0.3:
            pending.pop().settle(SEGMENT)
    for segment in pending:
        segment.settle(SEGMENT)
    order = [each.sequence for each, _ in proc.got]
    assert sorted(order) == list(range(len(messages)))
    for place, number in enumerate(order):
        actor = messages[number][0]
        overtaken = [later for later in order[place:] if later < number]
        assert not overtaken or (actor and all(messages[each][0] != actor for each in overtaken))
