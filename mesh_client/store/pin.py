"""`Pin`: a hold on one version."""

from typing import Any, Self

from mesh_client.calls.future import Future, finished
from mesh_client.store.catalog import Query
from mesh_client.store.session import release


class Pin(int):
    """The number of a version that the store keeps until `release`, or the end of who pinned it.

    It can be sent to any actor. Given as `version=`, it names the very version that was pinned,
    even if that number has been published again since. A `with` block releases it.

    Example:
        with store.pin().get() as version:
            replica.update.call(version).get()  # Each rank calls store.pull(into, version=version).
    """

    _directory: Any
    _lease: bytes
    _id: int

    @property
    def version(self) -> int:
        """Its number, as a plain `int`."""
        return int(self)

    def release(self) -> Future[None]:
        """Let the store evict the version. Any copy of the pin may, and more than once."""
        release(self._directory, self._lease)
        return finished(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.release()


def new_pin(directory: Any, lease: bytes, number: int, id: int) -> Pin:
    """Return the pin of a lease."""
    pin = Pin(number)
    vars(pin).update(_directory=directory, _lease=lease, _id=id)
    return pin


def query_of(pin: Pin, directory: Any) -> Query:
    """Return the query for a pin's version. To any other store, it is only a number."""
    fields = vars(pin)
    is_ours = fields.get("_directory") == directory
    return Query(version=int(pin), id=fields["_id"] if is_ours else None)
