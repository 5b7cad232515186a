"""A store's decisions: what appears, what is kept, and where copies go."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mesh_client.store.catalog import Caller, Catalog, PackedManifest, Query, VersionGoneError
from mesh_server.model.ids import ProcId
from support.fuzzing import fuzz


def caller(rank, ranks=2, generation=0):
    return Caller(ProcId(3, rank, generation), 4, rank, ranks, host=1 + rank, python="")


def publish(catalog, who, number, epoch=0, tag=b""):
    if version := catalog.join(who, number, epoch, size=10):
        version.parts[who.rank].slabs[who.host] = "slab"
        catalog.commit(version, who.rank, PackedManifest(tag, b""))
    return version


def publish_all(catalog, number, ranks=2):
    return [publish(catalog, caller(rank, ranks), number) for rank in range(ranks)][-1]


def copy(catalog, version, hosts):
    for rank, host in list(catalog.missing_copies(version, hosts)):
        version.parts[rank].slabs[host] = "slab"
    catalog.settle(version)


def numbers(catalog):
    return [version.number for version in catalog.whole]


@fuzz(100)
@given(st.lists(st.integers(0, 2), max_size=60), st.integers(1, 3))
def test_ranks_at_any_pace_use_bounded_memory_and_the_last_version_appears(turns, keep):
    catalog, counters = Catalog("s", 1, keep), [itertools.count() for _ in range(3)]
    last = max(map(turns.count, range(3)))
    for rank in [*turns, *(r for r in range(3) for _ in range(last + 1 - turns.count(r)))]:
        publish(catalog, caller(rank, 3), next(counters[rank]))
        assert len(catalog.in_memory) <= 2 * keep + 1
    assert catalog.find(Query()).number == last and len(catalog.in_memory) <= keep


def test_a_rank_that_is_always_far_behind_does_not_starve_the_readers():
    catalog = Catalog("s", 1, 1)
    for number in range(40):
        publish(catalog, caller(0), number)
        if number >= 5:
            publish(catalog, caller(1), number - 5)
    assert catalog.find(Query()).number >= 25


def test_a_late_part_from_before_a_replacement_joins_nothing():
    catalog = Catalog("s", 1, 2)
    publish(catalog, caller(0, generation=1), 5, epoch=1, tag=b"new")
    assert publish(catalog, caller(1), 5, epoch=0, tag=b"old") is None
    catalog.on_caller_ended(caller(0))
    publish(catalog, caller(1), 5, epoch=1, tag=b"new")
    assert {part.manifest.digest for part in catalog.find(Query()).parts.values()} == {b"new"}


def test_a_rank_that_publishes_a_number_again_starts_it_afresh():
    catalog = Catalog("s", 1, 2)
    for rank, tag in [(0, b"old"), (1, b"old"), (0, b"new"), (2, b"new"), (1, b"new")]:
        assert not catalog.whole
        publish(catalog, caller(rank, 3), 5, tag=tag)
    assert {part.manifest.digest for part in catalog.find(Query()).parts.values()} == {b"new"}


def test_a_version_is_on_its_way_unless_a_rank_that_it_lacks_has_ended():
    catalog = Catalog("s", 1, 2)
    assert catalog.is_on_its_way(version := publish(catalog, caller(0), 1))
    catalog.on_caller_ended(caller(1))
    assert not catalog.is_on_its_way(version)
    publish(catalog, caller(1, generation=1), 1, epoch=1)
    assert not catalog.is_on_its_way(publish(catalog, caller(0), 1, epoch=1))
    assert catalog.is_on_its_way(publish(catalog, caller(0), 2, epoch=1))


def test_after_a_rollback_a_later_number_is_waited_for():
    catalog = Catalog("s", 1, 3)
    for number in (4, 5, 6, 5):
        publish_all(catalog, number)
    assert numbers(catalog) == [4, 5]
    assert catalog.find(Query(version=6)) is None is catalog.find(Query(min_version=6))


def test_the_last_version_with_copies_stays_until_a_newer_one_has_them():
    catalog = Catalog("s", 2, 1)
    copy(catalog, publish_all(catalog, 1), {1, 2})
    for number in (2, 3):
        publish_all(catalog, number)
    assert numbers(catalog) == [1, 3] and not catalog.is_settled_through(catalog.newest_order)
    assert [each.number for each in catalog.on_host_lost(2, "boom")] == [3]
    assert catalog.is_settled_through(catalog.newest_order) and catalog.find(Query()).number == 1
    with pytest.raises(VersionGoneError, match=r"version 3 .* was lost: boom"):
        catalog.find(Query(min_version=2))
    assert list(catalog.missing_copies(catalog.newest(), {1, 7})) == [(0, 7), (1, 7)]


def test_copies_are_spread_evenly_over_the_publishers_hosts():
    catalog = Catalog("s", 2, 1)
    copies = dict(catalog.missing_copies(publish_all(catalog, 1, ranks=4), {1, 2, 3, 4, 9}))
    assert copies == {0: 2, 1: 3, 2: 4, 3: 1}


def test_the_memory_of_a_lost_version_stays_while_it_is_read():
    catalog = Catalog("s", 1, 1)
    catalog.hold(version := publish_all(catalog, 1))
    catalog.on_host_lost(1, "boom")
    assert not catalog.whole and not catalog.dropped
    catalog.release(version)
    assert catalog.dropped == [version] and not catalog.in_memory


def test_a_rank_s_nth_restore_goes_with_the_nth_of_the_others():
    catalog, script = Catalog("s", 1, 1), caller(0, ranks=1)._replace(actor_mesh=9)

    def restore(rank, is_start=False):
        version = catalog.agree(caller(rank), 0, is_start)
        catalog.end_complete_agreements(caller(rank))
        return version and version.number

    assert restore(0, is_start=True) is None  # Rank 1 never follows: it was not replaced.
    for number in (1, 2):
        publish(catalog, script, number)
        assert restore(0) == number
    publish(catalog, script, 3)
    assert [restore(1), restore(1)] == [1, 2] and numbers(catalog) == [3]
