"""However little each proc writes, a host keeps track of a bounded number of files."""

import asyncio

import pytest

from mesh_server.host import log_files
from mesh_server.model.ids import ProcId


@pytest.mark.parametrize(("quota", "kept"), [(1000, 2), (None, 5)])
def test_the_idlest_are_forgotten_and_go_unless_the_user_keeps_them(
    tmp_path, monkeypatch, quota, kept
):
    monkeypatch.setattr(log_files, "_MOST_FILES", 2)
    files, procs = log_files.LogFiles(tmp_path, quota), [ProcId(n, 0, 0) for n in range(5)]

    async def write():
        for proc in procs:
            files.write(proc, b"line\n")
        await files.close()

    asyncio.run(write())
    assert set(tmp_path.iterdir()) == set(map(files.path, procs[-kept:]))
    assert len(files._sizes) == 2
