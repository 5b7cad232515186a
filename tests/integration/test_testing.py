"""`patch_actor`, and the callbacks through which tools follow meshes."""

import asyncio
import itertools

import pytest

from mesh_client import Actor, endpoint, this_proc
from mesh_client.meshes.spawn_callbacks import (
    get_active_proc_meshes,
    register_proc_mesh_spawn_callback,
    unregister_proc_mesh_spawn_callback,
)
from mesh_client.testing import patch_actor
from support import WAIT, Runner, eventually

_names = (f"probe{number}" for number in itertools.count())


class Real(Actor):
    @endpoint
    def kind(self):
        return type(self).__name__


class Fake(Real):
    pass


class Other(Real):
    pass


def spawned_kind():
    return this_proc().spawn(next(_names), Real).kind.call_one().get(WAIT)


def test_patches_nest_and_end_with_their_block(job):
    with patch_actor(Real, Fake):
        assert spawned_kind() == "Fake"
        with pytest.raises(KeyError), patch_actor(Real, Other):
            raise KeyError(spawned_kind())
        assert spawned_kind() == "Fake"
        with patch_actor(Real, Other):
            assert spawned_kind() == "Other"
    assert spawned_kind() == "Real"


def test_a_patch_holds_in_older_and_newer_actors_until_it_ends(new_procs):
    older = new_procs().spawn("older", Runner)
    assert older.run.call_one(spawned_kind).get(WAIT) == "Real"
    with patch_actor(Real, Fake):
        both = older, new_procs().spawn("newer", Runner)
        assert [each.run.call_one(spawned_kind).get(WAIT) for each in both] == ["Fake"] * 2
    assert [each.run.call_one(spawned_kind).get(WAIT) for each in both] == ["Real"] * 2


def test_it_decorates_sync_and_async_functions(job):
    @patch_actor(Real, Other)
    async def later():
        await asyncio.sleep(0)
        return spawned_kind()

    assert patch_actor(Real, Fake)(spawned_kind)() == "Fake"
    assert asyncio.run(later()) == "Other"
    assert spawned_kind() == "Real"


def test_a_patch_may_come_before_the_job_and_name_classes_of_the_script(run):
    script = run("""
        from mesh_client.testing import patch_actor

        class Real(Actor):
            @endpoint
            def kind(self): return "real"

        class Fake(Actor):
            @endpoint
            def kind(self): return "fake"

        def nested():
            return this_host().spawn_procs().spawn("inner", Real).kind.call_one().get()

        with patch_actor(Real, Fake):
            say(start_runners().run.call_one(nested).get())
    """)
    assert script.succeed() == ["fake"]


def test_only_actor_classes_can_be_patched():
    with pytest.raises(TypeError, match="subclasses of Actor, not <class 'int'>"):
        patch_actor(Real, int)


def test_callbacks_hear_of_spawns_and_one_that_raises_stops_nothing(new_procs, caplog):
    heard = []
    callbacks = [lambda procs: 1 / 0, heard.append]
    for each in callbacks:
        register_proc_mesh_spawn_callback(each)
    try:
        procs = new_procs({"gpus": 2})
    finally:
        for each in callbacks:
            unregister_proc_mesh_spawn_callback(each)
    new_procs()
    assert heard == [procs]
    assert "ZeroDivisionError" in caplog.text
    with pytest.raises(ValueError, match="not a registered callback"):
        unregister_proc_mesh_spawn_callback(heard.append)


def test_a_mesh_is_active_until_anyone_stops_it(new_procs):
    first, second, third = (new_procs() for _ in range(3))
    assert get_active_proc_meshes() == [first, second, third]
    first.stop().get(WAIT)
    assert get_active_proc_meshes() == [second, third]
    third.spawn("stopper", Runner).run.call_one(lambda: second.stop().get(WAIT)).get(WAIT)
    eventually(lambda: get_active_proc_meshes() == [third], 20)
