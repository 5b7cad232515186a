"""Replaces one actor class by another in all of a job's spawns, for `testing.patch_actor`.

The coordinator holds the job's patches. A proc caches them, and is told when its copy is stale.
"""

import contextlib
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

from mesh_api.v1.spawn_pb2 import Patch, Patches, SetPatchRequest
from mesh_client.calls import scope
from mesh_server.model.errors import RefusedError
from mesh_server.transport.codec import script, unpickling
from mesh_server.transport.codec.script import owners


@dataclass
class _OwnPatch:
    """A patch that this process has made, and the jobs that it has told of it."""

    patch: Patch
    fake: type
    told: dict[str, scope.ProcContext] = field(default_factory=dict)


_own: dict[str, _OwnPatch] = {}
_known: weakref.WeakKeyDictionary[scope.ProcContext, Patches] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def patched(real: type, fake: type) -> Iterator[None]:
    """Replace `real` in this process's jobs, and in those that it starts within the block."""
    key = os.urandom(8).hex()
    patch = Patch(key=key, real=_name(real), fake=script.dumps(fake))
    _own[key] = own = _OwnPatch(patch, fake)
    try:
        for each in list(scope.process_scopes.values()):
            publish(each.ctx)
        yield
    finally:
        del _own[key]
        for ctx in own.told.values():
            if not ctx.proc.closed:
                with contextlib.suppress(RefusedError, ConnectionError):  # The job is ending.
                    _set(ctx, Patch(key=key))


def publish(ctx: scope.ProcContext) -> None:
    """Tell a job of this process's patches, if it has not heard of them."""
    for own in list(_own.values()):
        if ctx.job not in own.told and not ctx.proc.closed:
            if (ctx.job, ctx.proc.id.mesh) in owners.own_visits():
                raise RuntimeError(
                    f"a guest cannot use patch_actor: it would replace {own.patch.real} in all of "
                    f"job {ctx.job}; spawn the fake itself, or leave the job first"
                )
            _set(ctx, own.patch)
            own.told[ctx.job] = ctx


def known(ctx: scope.ProcContext) -> Patches:
    """Return the job's patches, as this proc last heard them."""
    return _known.get(ctx) or Patches()


def learn(ctx: scope.ProcContext, patches: Patches) -> None:
    """Keep the job's patches."""
    _known[ctx] = patches


def stand_in(cls: type, patches: Patches) -> type:
    """Return the class to spawn in place of `cls`, which is `cls` unless it is patched."""
    for patch in reversed(patches.patches):
        if isinstance(cls, type) and patch.real == _name(cls):
            own = _own.get(patch.key)
            return own.fake if own else unpickling.loads(patch.fake)
    return cls


def _name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _set(ctx: scope.ProcContext, patch: Patch) -> None:
    ctx.run(lambda: ctx.proc.coordinator.spawn.SetPatch(SetPatchRequest(patch=patch)))
