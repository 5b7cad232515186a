"""Whatever a sync's manifest says, it is applied inside the mirror or refused."""

import asyncio
import os
import tempfile
from pathlib import Path
from unittest import mock

from hypothesis import example, given
from hypothesis import strategies as st

from mesh_api.v1 import workspace_pb2 as wire
from mesh_server.host.workspace.mirror import Mirror
from mesh_server.model.errors import RefusedError
from mesh_server.model.workspace import OWN_DIRECTORY, WORKSPACE_VARIABLE
from support.fuzzing import fuzz

TOP = b"TOP"
"""Stands for the scratch directory, so that even an absolute path that got through stays in it."""
DEPTH = 12
"""The mirror lies this deep in it, and no chain of ".." here is as long."""

plain = st.lists(st.sampled_from([b"a", b"b", b"m.py", b"__pycache__"]), min_size=1, max_size=3)
ODD = [b"a", b"", b".", b"..", b"outside", b"\0", b"\xff\n", b"x" * 300, OWN_DIRECTORY.encode()]
odd = st.lists(st.sampled_from(ODD), min_size=1, max_size=3).filter(lambda parts: parts[0])
targets = st.sampled_from([b"", b"a", b"..", b"../outside", b"../outside/a", TOP, b"\0"])
paths = st.one_of(plain, plain, odd).map(b"/".join) | st.sampled_from([b"", TOP + b"/a"])
changes = st.builds(
    wire.Change,
    kind=st.sampled_from([*wire.ChangeKind.values(), wire.CHANGE_KIND_SYMLINK, 99]),
    path=paths,
    data=targets,
    mode=st.sampled_from([0o600, 0o755, 0o7777, 2**32 - 1]),
    upload=st.sampled_from(["", "", "0" * 32, "../../../outside/a"]),
    offset=st.sampled_from([0, 0, 0, 1, 2**64 - 1]),
)
manifests = st.lists(st.tuples(st.sampled_from([b"", b"", b"a", b".."]), changes), max_size=10)


def mirror_in(workspace):
    with mock.patch.dict(os.environ, {WORKSPACE_VARIABLE: str(workspace)}):
        return Mirror()


def snapshot(top, but):
    """Anything that is done to an entry, even a new link to it, changes its `st_ctime_ns`."""
    found = {}
    for directory, directories, files in os.walk(top):
        directories[:] = [name for name in directories if Path(directory, name) != but]
        for path in (Path(directory, name) for name in [".", *directories, *files]):
            found[path] = path.lstat().st_ctime_ns, path.lstat().st_mode, path.lstat().st_size
    return found


async def apply(mirror, manifest, top):
    for tree, change in manifest:
        request = wire.UpdateRequest(tree=tree, changes=[change])
        [copy] = request.changes
        copy.path, copy.data = (each.replace(TOP, top) for each in (copy.path, copy.data))
        try:
            await mirror.Update(request)
        except (ValueError, RefusedError) as error:
            assert type(error) in (ValueError, RefusedError)


def link(path, target):
    return b"", wire.Change(kind=wire.CHANGE_KIND_SYMLINK, path=path, data=target)


def step(kind, path, tree=b""):
    return tree, wire.Change(kind=kind, path=path, mode=0o777)


@fuzz(100)
@given(manifests)
@example([link(b"a", b"../outside"), *(step(kind, b"a/a") for kind in wire.ChangeKind.values())])
@example([link(b"a", b"../outside"), step(wire.CHANGE_KIND_FILE, b"b", tree=b"a")])
@example([link(b"a", b"../outside/a"), *(step(kind, b"a") for kind in (5, 1, 2, 6))])
@example([link(b"__pycache__", b"../outside"), step(wire.CHANGE_KIND_FILE, b"m.py")])
def test_nothing_outside_the_mirror_changes_and_its_record_stays_readable(manifest):
    with tempfile.TemporaryDirectory() as top:
        parent = Path(top, *"d" * DEPTH)
        workspace = parent / "workspace"
        for directory in (workspace, parent / "outside"):
            directory.mkdir(parents=True)
        for name in ("a", "m.pyc"):
            (parent / "outside" / name).write_text("not the sync's")
        before, mirror = snapshot(top, workspace), mirror_in(workspace)
        asyncio.run(apply(mirror, manifest, os.fsencode(top)))
        assert snapshot(top, workspace) == before
        for request in (wire.SurveyRequest(tree=b""), wire.SurveyRequest(tree=b"b")):
            surveys = [asyncio.run(each.Survey(request)) for each in (mirror, mirror_in(workspace))]
            assert len({frozenset(zip(s.paths, s.stamps, strict=True)) for s in surveys}) == 1


names = st.binary(min_size=1, max_size=8).filter(
    lambda name: name not in (b".", b"..") and not set(name) & set(b"/\0")
)


@fuzz(40)
@given(st.dictionaries(names, st.tuples(st.binary(max_size=20), st.text(max_size=4)), max_size=4))
def test_files_of_any_name_arrive_and_are_listed_by_the_next_job(files):
    request = wire.UpdateRequest(tree=b"tree")
    for name, (data, stamp) in files.items():
        request.changes.add(
            kind=wire.CHANGE_KIND_FILE, path=name, data=data, stamp=stamp, mode=0o600
        )
    with tempfile.TemporaryDirectory() as workspace:
        asyncio.run(mirror_in(workspace).Update(request))
        survey = asyncio.run(mirror_in(workspace).Survey(wire.SurveyRequest(tree=b"tree")))
        assert files == {
            name: (Path(workspace, "tree", os.fsdecode(name)).read_bytes(), stamp)
            for name, stamp in zip(survey.paths, survey.stamps, strict=True)
        }
