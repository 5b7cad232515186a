"""Shapes and return addresses in their wire form."""

import functools

from mesh_api.v1 import common_pb2
from mesh_api.v1.endpoints_pb2 import Frame
from mesh_server.model.ids import ProcId
from mesh_server.model.shape import Shape, Slice


def shape_to_proto(shape: Shape) -> common_pb2.Shape:
    """Return the wire form of `shape`."""
    ranks = shape.ndslice
    return common_pb2.Shape(
        labels=shape.labels, offset=ranks.offset, sizes=ranks.sizes, strides=ranks.strides
    )


def shape_from_proto(message: common_pb2.Shape) -> Shape:
    """Read a shape, or raise `ValueError` if the message describes none."""
    return _parse(message.SerializeToString())


def reply_frame(relayed: Frame, source: ProcId) -> Frame:
    """Return a frame that is addressed from `source` to the sender of a relayed frame."""
    sender = relayed.source
    return Frame(
        proc_mesh=sender.mesh,
        generation=sender.generation,
        ranks=common_pb2.Shape(offset=sender.rank),
        hosts=[relayed.source_host],
        source=source.to_proto(),
    )


@functools.lru_cache(maxsize=1024)
def _parse(encoded: bytes) -> Shape:
    message = common_pb2.Shape.FromString(encoded)
    ranks = Slice(offset=message.offset, sizes=message.sizes, strides=message.strides)
    return Shape(message.labels, ranks)
