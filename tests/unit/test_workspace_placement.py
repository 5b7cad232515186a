"""Which workspace a job gets on a host that other projects use too."""

import asyncio
import os
from pathlib import Path

import pytest

from mesh_api.v1 import workspace_pb2 as wire
from mesh_server.host.workspace.mirror import Mirror
from mesh_server.host.workspace.placement import MAX_WORKSPACES


@pytest.fixture
def new_job(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKSPACE_DIR", str(tmp_path))
    jobs = []
    yield lambda: jobs.append(Mirror()) or jobs[-1]
    for each in jobs:
        each.close()


def sync(job, tree, source, *changes, machine="laptop"):
    """Return the job's workspace after a sync."""

    async def run():
        trees = [wire.TreeSource(tree=tree.encode(), source=os.fsencode(source))]
        await job.Reserve(wire.ReserveRequest(machine=machine, trees=trees))
        await job.Update(wire.UpdateRequest(tree=tree.encode(), changes=changes))
        await job.Publish(wire.PublishRequest(paths=[tree.encode()]))

    asyncio.run(run())
    return Path(job.directory)


@pytest.mark.parametrize(
    ("tree", "source", "machine", "shares_while_running", "shares_later"),
    [
        ("a/src", "/one", "laptop", True, True),
        ("a/lib", "/two", "laptop", True, True),
        ("a/src", "/one", "desktop", False, True),
        ("a/src", "/two", "laptop", False, False),
        ("a/src/inner", "/two", "laptop", False, False),
        ("a", "/two", "laptop", False, False),
        ("", "/two", "laptop", False, False),
    ],
)
@pytest.mark.parametrize("is_running", [True, False])
def test_only_trees_that_would_collide_go_apart(
    new_job, tmp_path, tree, source, machine, shares_while_running, shares_later, is_running
):
    first = new_job()
    assert sync(first, "a/src", "/one") == tmp_path
    if not is_running:
        first.close()
    shares = sync(new_job(), tree, source, machine=machine) == tmp_path
    assert shares == (shares_while_running if is_running else shares_later)


def test_a_job_replaces_its_own_tree_unless_another_job_uses_it(new_job, tmp_path):
    job = new_job()
    assert sync(job, "src", "/one") == sync(job, "src", "/two") == tmp_path
    assert sync(job, "src", (tmp_path / "src").resolve()) == tmp_path
    assert sync(new_job(), "src", "/two") == tmp_path
    assert sync(job, "src", "/three") != tmp_path


def test_workspaces_are_bounded_except_by_running_jobs(new_job):
    count, places = MAX_WORKSPACES + 2, set()
    for number in range(count):
        places.add(sync(job := new_job(), "src", f"/{number}"))
        job.close()
    assert len(places) == MAX_WORKSPACES
    assert len({sync(new_job(), "src", f"/{number}") for number in range(count)}) == count


def test_a_move_brings_an_older_copy_of_the_earlier_trees_up_to_date(new_job, tmp_path):
    def put(path, data=b"", kind=wire.CHANGE_KIND_FILE):
        return wire.Change(kind=kind, path=path, data=data, mode=0o500, digest=f"{kind}{data}")

    sync(new_job(), "src", "/theirs")
    first, second = new_job(), new_job()
    sync(first, "lib", "/lib", put(b"edited", b"1"), put(b"gone"), put(b"retyped"))
    place = sync(first, "src", "/ours")
    first.close()
    deletions = [put(path, kind=wire.CHANGE_KIND_DELETE) for path in (b"gone", b"retyped")]
    directory = put(b"retyped", kind=wire.CHANGE_KIND_DIRECTORY)
    link = put(b"retyped/link", b"../edited", wire.CHANGE_KIND_SYMLINK)
    assert (
        sync(second, "lib", "/lib", *deletions, put(b"edited", b"2"), directory, link) == tmp_path
    )
    assert sync(second, "src", "/ours") == place
    assert second.import_path == (str(place / "src"), str(place / "lib"))
    assert sorted(os.listdir(place / "lib")) == ["edited", "retyped"]
    assert (place / "lib/retyped/link").read_text() == "2"
    assert (place / "lib/edited").stat().st_mode & 0o777 == 0o500
