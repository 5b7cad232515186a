"""Gives a spare the code that was synced to other hosts.

The files come from a host that has them. The script's own may have been edited since the sync.
"""

import os
from collections.abc import Iterable

from mesh_api.v1 import workspace_pb2 as wire
from mesh_server.coordinator.hosts import Host
from mesh_server.coordinator.state.synced_code import SyncedCode, SyncedTree
from mesh_server.model.errors import NotFoundError, RefusedError, UnreachableError
from mesh_server.model.workspace import ENVIRONMENTS

HOST_ERRORS = (RefusedError, UnreachableError, NotFoundError)
"""What a call to a host raises if the host refuses it, or has gone."""

_ATTEMPTS = 3
_PATHS_AT_ONCE = 1000
_DIRECTORY = "directory"  # The digest of a directory.


async def bring_up_to_date(spare: Host, wanted: SyncedCode, hosts: Iterable[Host]) -> None:
    """Give `spare` the trees and the import path of `wanted`, or raise one of `HOST_ERRORS`."""
    hosts, paths = list(hosts), list(wanted.paths)
    missing = spare.synced.lacks(wanted)
    for name, tree in missing.items():
        await _fetch(spare, name, tree, hosts)
    if missing or spare.synced.paths != paths:
        await spare.ask_workspace("Publish", wire.PublishRequest(paths=paths, replace=True))
        spare.synced.paths = paths


async def _fetch(spare: Host, name: bytes, tree: SyncedTree, hosts: list[Host]) -> None:
    """Copy a tree from a host that has it. If that host fails, try the next."""
    problem: Exception = RefusedError("no host that had the synced code is left; sync it again")
    for attempt in range(_ATTEMPTS):
        sources = [host for host in hosts if host.lost is None and host.synced.has(name, tree)]
        if spare.lost is not None or not sources:
            break
        source = sources[attempt % len(sources)]
        state, origin = source.synced.trees[name], wire.TreeSource(tree=name, source=tree.source)
        spare.synced.trees.pop(name, None)
        try:
            await spare.ask_workspace(
                "Reserve", wire.ReserveRequest(machine=tree.machine, trees=[origin])
            )
            if os.fsdecode(name).startswith(ENVIRONMENTS):
                await _require_same_directory(source, spare, name)
            await _copy(source, spare, name)
        except HOST_ERRORS as error:
            problem = error
            await source.settled()
        else:
            spare.synced.trees[name] = state
            return
    raise problem


async def _require_same_directory(source: Host, spare: Host, tree: bytes) -> None:
    """Refuse an environment whose files would name a directory that the spare does not have."""
    request = wire.SurveyRequest(tree=tree)
    theirs = os.fsdecode((await source.ask_workspace("Survey", request)).directory)
    ours = os.fsdecode((await spare.ask_workspace("Survey", request)).directory)
    if ours != theirs:
        raise RefusedError(
            f"the synced conda environment works only in {theirs}, and its workspace is {ours}; "
            "give the hosts and their spares the same WORKSPACE_DIR"
        )


async def _copy(source: Host, spare: Host, tree: bytes) -> None:
    # The two may share a disk. A sync between their surveys must not look like a difference.
    before, theirs, ours = None, await _survey(source, tree), {}
    while theirs != before:
        before, ours, theirs = theirs, await _survey(spare, tree), await _survey(source, tree)
    gone = [
        path
        for path, digest in sorted(ours.items(), reverse=True)
        if path not in theirs
        or (theirs[path] and (theirs[path] == _DIRECTORY) != (digest == _DIRECTORY))
    ]
    for path in gone:
        del ours[path]
    if deletions := [wire.Change(kind=wire.CHANGE_KIND_DELETE, path=path) for path in gone]:
        await spare.ask_workspace("Update", wire.UpdateRequest(tree=tree, changes=deletions))
    # An entry without a digest was altered by a worker there. It is only better than nothing.
    paths = sorted(p for p, digest in theirs.items() if p not in ours or "" != digest != ours[p])
    offset, upload = 0, ""
    while paths:
        upload = upload if offset else os.urandom(16).hex()
        request = wire.ReadRequest(
            tree=tree, paths=paths[:_PATHS_AT_ONCE], offset=offset, upload=upload
        )
        read = await source.ask_workspace("Read", request)
        await spare.ask_workspace("Update", wire.UpdateRequest(tree=tree, changes=read.changes))
        paths, offset = paths[read.finished :], read.offset


async def _survey(host: Host, tree: bytes) -> dict[bytes, str]:
    survey = await host.ask_workspace("Survey", wire.SurveyRequest(tree=tree))
    return dict(zip(survey.paths, survey.digests, strict=True))
