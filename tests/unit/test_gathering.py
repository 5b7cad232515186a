"""How a host bundles the replies to a mesh call, on a scripted clock."""

import pytest

from mesh_api.v1.endpoints_pb2 import FRAME_KIND_BUNDLE, FRAME_KIND_RESULT, Frame, FrameKind
from mesh_server.host.network import gathering
from mesh_server.host.network.gathering import LINGER_SECONDS, Gatherer
from mesh_server.model.limits import CHUNK

ERROR = FrameKind.Value("FRAME_KIND_ERROR")


class Timer:
    def __init__(self, timers, callback):
        self.timers = timers
        timers[self] = callback

    def cancel(self):
        self.timers.pop(self, None)


class Host:
    """A gatherer, its clock, and all that leaves the host."""

    def __init__(self):
        self.sent, self.timers = [], {}
        self.gatherer = Gatherer(self, self.sent.append)

    def call_later(self, delay, callback):
        assert delay == LINGER_SECONDS
        return Timer(self.timers, callback)

    def linger(self):
        for timer in list(self.timers):
            self.timers.pop(timer)()

    def call(self, replies, call_id=1, caller=0):
        source = {"mesh": 5, "rank": caller, "generation": 2}
        self.gatherer.expect(Frame(call_id=call_id, source=source), replies)

    def reply(self, rank, call_id=1, caller=0, **fields):
        to = {"proc_mesh": 5, "ranks": {"offset": caller}, "generation": 2, "hosts": [9]}
        frame = Frame(**{"kind": FRAME_KIND_RESULT, **to, **fields}, call_id=call_id, rank=rank)
        if not self.gatherer.hold(frame):
            self.sent.append(frame)

    def ranks(self):
        """A list for each bundle, and a number for each frame that went alone."""
        return [[part.rank for part in each.parts] or each.rank for each in self.sent]


@pytest.fixture
def host():
    return Host()


def test_the_last_reply_sends_all_in_one_frame_to_the_caller(host):
    host.call(3, call_id=7, caller=4)
    for rank in (2, 0, 1):
        assert host.sent == []
        host.reply(rank, call_id=7, caller=4, payload=bytes([rank]))
    (bundle,) = host.sent
    assert (bundle.kind, list(bundle.hosts)) == (FRAME_KIND_BUNDLE, [9])
    assert (bundle.proc_mesh, bundle.ranks.offset, bundle.generation) == (5, 4, 2)
    assert [(part.kind, part.call_id, part.rank, part.payload) for part in bundle.parts] == [
        (FRAME_KIND_RESULT, 7, rank, bytes([rank])) for rank in (2, 0, 1)
    ]
    assert host.timers == {}


def test_a_reply_that_nobody_expected_goes_alone(host):
    host.reply(0)
    host.call(2)
    host.reply(1, call_id=2)
    host.reply(2, caller=1)
    assert host.ranks() == [0, 1, 2]


def test_replies_wait_for_a_slow_rank_only_for_a_while(host):
    host.call(4)
    host.reply(0)
    host.reply(1)
    host.linger()
    assert host.ranks() == [[0, 1]]
    host.reply(2)
    host.reply(3)
    assert (host.ranks(), host.timers) == ([[0, 1], [2, 3]], {})


def test_calls_and_callers_are_bundled_apart(host):
    keys = [(1, 0), (2, 0), (1, 1)]
    for key in keys:
        host.call(2, *key)
    for rank, key in enumerate(keys * 2):
        host.reply(rank, *key)
    assert host.ranks() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize("fields", [{"kind": ERROR}, {"segment_size": 1}])
def test_another_kind_of_reply_follows_those_held_and_counts(host, fields):
    host.call(3)
    host.reply(0)
    host.reply(1, **fields)
    host.reply(2)
    assert (host.ranks(), host.timers) == ([[0], 1, [2]], {})


def test_a_message_never_overtakes_a_reply_to_the_same_proc(host):
    host.call(2)
    host.reply(0)
    host.reply(8, caller=1, sequence=1)
    host.reply(9, sequence=1)
    host.reply(1)
    assert host.ranks() == [8, [0], 9, [1]]


def test_a_full_bundle_goes_at_once(host):
    host.call(5)
    for rank in range(3):
        host.reply(rank, payload=bytes(CHUNK // 2))
    assert host.ranks() == [[0, 1]]


def test_a_reset_sends_what_is_held_and_holds_no_more(host):
    host.call(3)
    host.reply(0)
    host.gatherer.reset()
    host.reply(1)
    assert (host.ranks(), host.timers) == ([[0], 1], {})


def test_the_oldest_unanswered_call_is_forgotten(host, monkeypatch):
    monkeypatch.setattr(gathering, "_MOST_OPEN", 2)
    for call_id in (1, 2, 3):
        host.call(2, call_id)
    for call_id in (1, 2, 3):
        host.reply(call_id, call_id)
    assert host.ranks() == [1]
