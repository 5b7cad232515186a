"""A host's log files when there are very many, or no thread to write them."""

import asyncio
from unittest.mock import Mock

import pytest

from mesh_server.host.logs import log_files
from mesh_server.model.ids import ProcId
from support import fail


@pytest.mark.parametrize(("quota", "kept"), [(1000, 2), (None, 5)])
def test_the_idlest_are_forgotten_and_go_unless_the_user_keeps_them(
    tmp_path, monkeypatch, quota, kept
):
    monkeypatch.setattr(log_files, "_MOST_FILES", 2)
    files, procs = log_files.LogFiles(tmp_path, quota, fail), [ProcId(n, 0, 0) for n in range(5)]

    async def write():
        for proc in procs:
            files.write(proc, b"line\n")
        await files.close()

    asyncio.run(write())
    assert set(tmp_path.iterdir()) == set(map(files.path, procs[-kept:]))
    assert len(files._sizes) == 2


def test_having_no_thread_costs_the_lines_and_one_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(asyncio, "to_thread", Mock(side_effect=RuntimeError("no thread")))
    files = log_files.LogFiles(tmp_path, None, fail)

    async def write():
        for _ in range(2):
            files.write(ProcId(3, 0, 0), b"line\n")
            await files.close()

    asyncio.run(write())
    assert caplog.messages == [f"output is missing from the files in {tmp_path}: no thread"]
