"""What the tasks of a store's directory share: its catalog, its keepers, and a way to wait."""

import asyncio
import contextlib
import logging
import traceback
import weakref
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

from mesh_client.calls.scope import here
from mesh_client.errors import ActorError, StoppedError, SupervisionError
from mesh_client.meshes.context import context
from mesh_client.store.catalog import Catalog, PackedManifest, Version
from mesh_client.store.keeper import PartUnavailableError
from mesh_client.store.keepers import Keepers

T = TypeVar("T")

_log = logging.getLogger("actormesh")


class Cluster:
    """Use it on the directory's event loop, and call `sync` after each change to the catalog."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.keepers = Keepers(catalog.name, self._on_keeper_lost, self.start_service)
        self.losses = 0
        """How many keepers have ended."""
        self.manifests: weakref.WeakValueDictionary[bytes, PackedManifest]
        self.manifests = weakref.WeakValueDictionary()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._revision = catalog.revision
        self._changed = asyncio.Event()

    def start_task(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run a coroutine until it ends, or the store does."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def start_service(self, work: Coroutine[Any, Any, None]) -> None:
        """Do that for work which nobody awaits. If it raises, the store fails."""
        actor = context().actor_instance

        def on_done(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                actor.abort("".join(traceback.format_exception(error)))

        self.start_task(work).add_done_callback(on_done)

    async def close(self) -> None:
        """Cancel the tasks."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def sync(self, *, wake: bool = False) -> None:
        """Have the keepers free what the catalog has dropped, and wake those who wait for it."""
        catalog = self.catalog
        if catalog.dropped:
            versions = {each.id: bool(each.writing) for each in catalog.dropped}
            catalog.dropped.clear()
            for keeper in self.keepers.running.values():
                with contextlib.suppress(SupervisionError):
                    # A keeper that is stopping would warn of a broadcast.
                    keeper.drop.call_one(versions, catalog.in_memory)
        if wake or catalog.revision != self._revision:
            self._revision = catalog.revision
            self._changed.set()
            self._changed = asyncio.Event()

    async def until(self, condition: Callable[[], T | None]) -> T:
        """Return the first truthy result of `condition`, which is tried after each change."""
        while not (result := condition()):
            await self._changed.wait()
        return result

    @contextlib.contextmanager
    def holding(self, version: Version) -> Iterator[None]:
        """Keep a version from being evicted during the block."""
        self.catalog.hold(version)
        try:
            yield
        finally:
            self.catalog.release(version)
            self.sync()

    async def call(self, host: int, method: str, *args: object) -> Any:
        """Call a host's keeper, which is started if need be. Its errors are raised as themselves.

        Raises:
            PartUnavailableError: The keeper ended before its reply was read, or a source failed.
        """
        keeper = await self.keepers.on(host)
        try:
            result = await getattr(keeper, method).call_one(*args)
        except SupervisionError as error:
            self.keepers.lose(host, keeper, error)
            raise PartUnavailableError(str(error)) from None
        except ActorError as error:
            raise error.exception from None
        if self.keepers.running.get(host) is not keeper:
            raise PartUnavailableError("the keeper has ended")
        return result

    def warn(self, text: str) -> None:
        """Log a warning about the store, unless it is being stopped."""
        if (actor := here().actor) and not actor.mailbox.refusal:
            _log.warning("the store %r %s", self.catalog.name, text)

    def intern(self, digest: bytes, data: bytes) -> PackedManifest:
        """Return the one copy of a manifest that the directory keeps."""
        return self.manifests.setdefault(digest, PackedManifest(digest, data))

    def _on_keeper_lost(self, host: int, cause: SupervisionError) -> None:
        self.losses += 1
        lost = self.catalog.on_host_lost(host, str(cause))
        if lost and not self.catalog.whole and not isinstance(cause, StoppedError):
            self.warn(f"has lost all its versions: {cause}")
        self.sync()


def manifests_of(version: Version) -> list[PackedManifest]:
    """Return the manifests of a whole version, by rank."""
    return [part.manifest for _, part in sorted(version.parts.items()) if part.manifest]
