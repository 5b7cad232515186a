"""Which hosts are evicted for silent links, and when a lease runs out, on a fake clock."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mesh_server.coordinator.evictions import Evictions
from mesh_server.model.ids import LOCAL_HOST
from mesh_server.transport.grpc.host_lease import HostLease
from support.fake_world import FakeClock

WAIT = 5


class Network:
    """Hosts numbered from 1, of which the pairs in `cut` cannot reach each other."""

    def __init__(self, hosts, cut=()):
        self.clock, self.evicted, self.cut = FakeClock(), [], set(map(frozenset, cut))
        self.evictions = Evictions(
            self.clock, lambda: range(1, hosts + 1), self._probe, self._evict
        )

    def _probe(self, *link):
        if frozenset(link) in self.cut:
            self.clock.call_later(2, lambda: self.evictions.on_probe_failed(link))

    def _evict(self, host, other, reason):
        self.evicted.append(host)
        self.evictions.on_lost(host)

    def report(self, *links, then=WAIT):
        for link in links:
            self.evictions.on_silent(link, "no answer", WAIT)
        self.clock.advance(then)
        return self.evicted


def isolating(hosts, *victims):
    return [(victim, other) for victim in victims for other in range(1, hosts + 1)]


@pytest.mark.parametrize("links", [[(1, 2)], [(2, 1)], [(1, 2), (1, 3), (1, 4), (4, 1)]])
def test_a_host_that_is_cut_off_goes_alone_whoever_complains(links):
    assert Network(4, isolating(4, 1)).report(*links) == [1]


def test_a_host_that_only_talks_to_two_that_are_cut_off_stays():
    assert Network(5, isolating(5, 1, 2)).report((1, 3), (2, 3)) == [1, 2]


def test_the_smaller_side_of_a_large_split_goes():
    cut = list(itertools.product(range(1, 61), range(61, 101)))
    assert Network(100, cut).report(*cut) == list(range(61, 101))


def test_hosts_that_cannot_reach_each_other_and_never_try_are_left_alone():
    pools = itertools.product([1, 2], [3, 4, 5, 6])
    assert Network(6, [*pools, (3, 4)]).report((3, 4)) == [4]


def test_the_controllers_host_is_never_evicted():
    assert Network(3).report((1, LOCAL_HOST), (LOCAL_HOST, 2), (3, 2)) == [1, 2]


def test_a_late_suspect_gets_its_full_time():
    network = Network(4, isolating(4, 3))
    assert network.report((1, 2), then=WAIT - 1) == []
    network.evictions.on_heard((1, 2))
    assert network.report((3, 4), then=WAIT - 1) == []
    assert network.report(then=1) == [3]


@pytest.mark.parametrize(("event", "argument"), [("on_heard", (1, 2)), ("on_lost", 1)])
def test_a_link_that_mends_or_is_explained_costs_nobody(event, argument):
    network = Network(3, isolating(3, 1))
    network.report((1, 2), then=WAIT - 1)
    getattr(network.evictions, event)(argument)
    assert network.report() == []


@given(st.sets(st.sampled_from(list(itertools.permutations(range(1, 8), 2)))))
def test_no_fewer_hosts_would_explain_the_links(links):
    def explains(hosts):
        return all(set(link) & set(hosts) for link in links)

    evicted = Network(7, links).report(*links)
    assert explains(evicted)
    assert not (links and any(map(explains, itertools.combinations(range(1, 8), len(evicted) - 1))))


@pytest.mark.parametrize(
    ("attempts", "is_refused"),
    [("RRRRR", True), ("RRRR", False), ("RRR.RRRR", False), ("R     R", False)],
)
def test_a_port_must_refuse_every_attempt_for_two_seconds(attempts, is_refused):
    lease = HostLease(30, 0)
    for step, attempt in enumerate(attempts):
        if attempt != " ":
            lease.on_attempt_ended(step / 2, was_refused=attempt == "R")
    assert lease.is_refused == is_refused


def test_part_of_a_message_renews_the_lease_and_keeps_the_connection():
    lease = HostLease(8, 0)
    for now in range(2, 100, 6):
        lease.on_bytes(now)
        assert not (lease.has_expired(now + 6) or lease.should_redial(now + 6, is_established=True))
    assert lease.has_expired(now + 13)


def test_another_transfer_renews_the_lease_but_not_for_ever():
    lease, redials = HostLease(8, 0), []
    for now in range(1, 81):
        lease.on_other_transfer(now)
        assert not lease.has_expired(now)
        if lease.should_redial(now, is_established=False):
            lease.on_connected(now)
            redials.append(now)
    assert redials == [4, 11, 24, 49]
    lease.on_other_transfer(93)
    assert lease.has_expired(93)
