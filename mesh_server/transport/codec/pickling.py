"""The pickler behind the codec: cloudpickle, with tensors and large buffers kept out of band."""

import marshal
import pickle
import sys
import types
from typing import Any

import cloudpickle

from mesh_server.transport.codec.tensors import TensorReducer

PROTOCOL = 5
"""The pickle protocol of every message."""

MIN_OUT_OF_BAND = 64 << 10
"""Smaller buffers stay in the pickle: the receiver copies them, so they pin no segment."""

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
        if len(view) < MIN_OUT_OF_BAND:
            return True
        self.buffers.append(view)
        return False


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one value into `output`."""

    _tensors: TensorReducer | None = None

    def __init__(self, output: Pickled) -> None:
        super().__init__(output, PROTOCOL, output.keep_in_band)

    def reducer_override(self, obj: Any) -> Any:
        """Reduce code, tensors, read-only arrays, and whatever cloudpickle sends by value."""
        kind = type(obj)
        if kind is types.CodeType:  # cloudpickle drops the file name, which leads to the source.
            return marshal.loads, (marshal.dumps(obj),)
        # Either library may be absent, or half imported by another thread.
        if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
            if self._tensors is None:
                self._tensors = TensorReducer()
            return self._tensors.reduce(obj)
        if kind is getattr(sys.modules.get("numpy"), "ndarray", None) and not obj.flags.writeable:
            return obj.copy("K").__reduce_ex__(PROTOCOL)
        return super().reducer_override(obj)
