"""Two ledgers, joined by connections that break at any moment."""

import collections

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mesh_api.v1.common_pb2 import Receipt
from mesh_api.v1.endpoints_pb2 import Batch, DeliverRequest
from mesh_server.model.errors import ProtocolError
from mesh_server.model.limits import MIB
from mesh_server.transport.grpc.resumable import Ledger


class End:
    """A ledger, what it was given and has passed on, and what it has on the wire."""

    def __init__(self):
        self.ledger = Ledger()
        self.given, self.passed_on = [], []
        self.wire = collections.deque()

    def add(self):
        self.given.append(str(len(self.given)).encode())
        self.ledger.add(DeliverRequest(batch=Batch(chunk=self.given[-1])))

    def write(self):
        message = self.ledger.next_unsent() or DeliverRequest()
        self.ledger.add_receipt(message)
        self.wire.append(message.SerializeToString())

    def read(self, other):
        if other.wire:
            message = DeliverRequest.FromString(other.wire.popleft())
            if self.ledger.accept(message):
                self.passed_on.append(message.batch.chunk)


ACTIONS = st.sampled_from(["add", "add", "write", "write", "read", "read", "reset"])


@settings(max_examples=200, deadline=None)
@given(st.lists(st.tuples(ACTIONS, st.booleans()), min_size=30, max_size=150))
def test_everything_arrives_once_and_in_order(steps):
    ends = End(), End()
    for action, side in steps:
        end, other = ends[side], ends[not side]
        if action == "reset":
            for each in ends:
                each.wire.clear()
                each.ledger.rewind()
        elif action == "read":
            end.read(other)
        else:
            getattr(end, action)()
        assert end.passed_on == other.given[: len(end.passed_on)]

    for _ in range(len(steps) + 2):
        for end, other in ends, ends[::-1]:
            end.write()
            while end.wire:
                other.read(end)
    for end, other in ends, ends[::-1]:
        assert end.passed_on == other.given
        end.ledger.rewind()
        assert end.ledger.next_unsent() is None


def test_the_writer_pauses_until_the_receipt_that_the_reader_owes():
    writer, reader, count = Ledger(), Ledger(), 0
    while writer.has_room:
        writer.add(DeliverRequest(batch=Batch(chunk=bytes(MIB))))
        count += 1
        assert count <= 64
    assert not reader.owes_receipt
    while message := writer.next_unsent():
        assert reader.accept(message)
    assert reader.owes_receipt

    reader.add_receipt(receipt := DeliverRequest())
    assert not writer.accept(receipt)
    assert writer.has_room and not reader.owes_receipt


@pytest.mark.parametrize("receipt", [Receipt(number=2), Receipt(number=1, received=1)])
def test_a_gap_or_a_receipt_for_nothing_is_refused(receipt):
    with pytest.raises(ProtocolError, match="out of turn"):
        Ledger().accept(DeliverRequest(receipt=receipt))
