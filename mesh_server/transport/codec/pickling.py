"""The pickler behind the codec: cloudpickle, with tensors and large buffers kept out of band."""

import marshal
import pickle
import sys
import types
from typing import Any

import cloudpickle

from mesh_server.transport.codec import device_meshes, tensors, unpickling
from mesh_server.transport.codec.storages import MIN_OUT_OF_BAND, RESERVED

PROTOCOL = 5
"""The pickle protocol of every message."""

Piece = bytes | memoryview


class Pickled:
    """A pickle in pieces, and its out-of-band buffers. Both refer to the value's own memory."""

    __slots__ = ("buffers", "pieces", "size")

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.size = 0
        self.buffers: list[memoryview] = []

    def write(self, data: bytes | bytearray | pickle.PickleBuffer) -> None:
        """Append a piece of the pickle. A pickler passes large `bytes` as they are, uncopied."""
        piece = data if type(data) is bytes else pickle.PickleBuffer(data).raw()
        self.pieces.append(piece)
        self.size += len(piece)

    def keep_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        """The pickler's `buffer_callback`: keep a large buffer, or return True for a small one."""
        view = buffer.raw()
        if len(view) < MIN_OUT_OF_BAND and view.obj is not RESERVED:
            return True
        self.buffers.append(view)
        return False


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one value into `output`."""

    _tensors: tensors.TensorReducer | None = None

    def __init__(self, output: Pickled) -> None:
        super().__init__(output, PROTOCOL, output.keep_in_band)
        self._buffers = output.buffers

    def dump(self, obj: object) -> None:
        """Pickle the value, and then gather its tensors' bytes."""
        pickle.Pickler.dump(self, obj)
        if self._tensors and self._tensors.departures:
            self._tensors.departures.fill(self._buffers)

    def reducer_override(self, obj: Any) -> Any:
        """Reduce code, tensors, read-only arrays, and whatever cloudpickle sends by value."""
        kind = type(obj)
        if obj is tensors.rebuild_small:  # cloudpickle is slow to find that it goes by name.
            return NotImplemented
        if kind is types.CodeType:  # cloudpickle drops the file name, which leads to the source.
            return marshal.loads, (marshal.dumps(obj),)
        if kind is types.ModuleType:
            reduced = self.dispatch_table[kind](obj)
            is_by_name = reduced[0] is cloudpickle.cloudpickle.subimport
            return (unpickling.import_module, reduced[1]) if is_by_name else reduced
        # Either library may be absent, or half imported by another thread.
        if torch := sys.modules.get("torch"):
            if issubclass(kind, getattr(torch, "Tensor", ())):
                if self._tensors is None:
                    self._tensors = tensors.TensorReducer(torch)
                return self._tensors.reduce(obj)
            if kind.__name__ in tensors.CONSTANT_TYPES and kind.__module__ == "torch":
                return tensors.reduce_constant(obj)
            if issubclass(kind, getattr(sys.modules.get(device_meshes.MODULE), "DeviceMesh", ())):
                return device_meshes.reduce(obj)
        if kind is getattr(sys.modules.get("numpy"), "ndarray", None) and not obj.flags.writeable:
            return obj.copy("K").__reduce_ex__(PROTOCOL)
        return super().reducer_override(obj)
