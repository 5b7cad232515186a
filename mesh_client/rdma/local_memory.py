"""This process's end of a transfer or a registration: regions that count as one run of bytes."""

from collections.abc import Sequence

from mesh_client.rdma.pinning import Pin, pin_of
from mesh_client.rdma.regions import Region
from mesh_server.agent.buffer_registry import Memory
from mesh_server.transport.bulk.layout import HOST, Layout


class LocalMemory(Memory):
    """Regions of this process. From `pin` until `release`, torch cannot move them."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self.regions = regions
        file = regions[0].file if regions else None
        is_in_file = file and all(region.file == file for region in regions)
        self.layout = Layout.of([region.piece for region in regions], file if is_in_file else None)
        special = [region for region in regions if type(region) is not Region]
        self.writable = all(region.writable for region in regions)
        self.is_on_host = all(region.piece.device == HOST for region in special)
        self.has_long_runs = all(region.has_long_runs for region in special)
        self._pins: list[Pin] = []

    @property
    def is_direct(self) -> bool:
        """Whether the kernel should copy it, and not torch through a staging area."""
        return self.is_on_host and self.has_long_runs

    def is_direct_in(self, offset: int, size: int) -> bool:
        """Like `is_direct`, for a range."""
        parts = self.layout.parts(offset, size)
        return self.is_direct or LocalMemory([self.regions[at] for at, _, _ in parts]).is_direct

    def pin(self, *, is_registered: bool = False) -> None:
        """Keep it in place. A registered CPU tensor stays fixed in size, as after `numpy()`."""
        for region in self.regions:
            if region.piece.size and type(region.holder) is not memoryview:
                self._pins.append(pin := pin_of(region.holder))
                pin.add(self, stays_fixed=is_registered and region.piece.device == HOST)

    def release(self) -> bool:
        while self._pins:
            self._pins.pop().discard(self)
        self.regions = ()
        return True

    def synchronize(self) -> None:
        if not self.is_on_host:
            for region in self.regions:
                region.synchronize()

    def read(self, offset: int, target: memoryview) -> None:
        self._copy(offset, target, write=False)

    def write(self, offset: int, source: memoryview) -> None:
        self._copy(offset, source, write=True)

    def _copy(self, offset: int, view: memoryview, *, write: bool) -> None:
        for index, start, stop in self.layout.parts(offset, len(view)):
            self.regions[index].copy(start, view[: stop - start], write=write)
            view = view[stop - start :]
