"""Turns values into messages and back.

A message is at most `INLINE_LIMIT` bytes and, if the value needs more, one segment. Its first byte
tells which of three forms it has:

- a plain pickle;
- `_PACKED`, a count, that many sizes, and then the pickle and its out-of-band buffers, each of
  them starting on a multiple of 64 bytes;
- `_IN_SEGMENT` alone, with the packed form in the segment.
"""

import itertools
import mmap
import pickle
import struct
from collections.abc import Sequence
from typing import Any

from mesh_server.transport.bulk import parts
from mesh_server.transport.bulk.memory import private_copy, round_up
from mesh_server.transport.bulk.segments import Segment, SegmentWriter
from mesh_server.transport.codec import pickle_errors, script
from mesh_server.transport.codec.pickling import PROTOCOL, Pickled, Piece
from mesh_server.transport.codec.unpickling import loads

INLINE_LIMIT = 1 << 20
"""The most bytes that a message has outside its segment."""

FlatPiece = bytes | memoryview
"""One piece of a flattened message. All pieces after the first may be given as one mapping."""

_PACKED = b"P"
_IN_SEGMENT = b"S"
_PICKLE_OPCODE = pickle.PROTO[0]
_HEADER = struct.Struct("<c3xI")
_ALIGNMENT = 64
_SCALARS = frozenset({type(None), bool, int, float})
_STRINGS = frozenset({str, bytes})
_SHORT = 32 << 10
_SMALL_SHARE = 1 / 4
_COPIED_SHARE = 1 / 16


class ForReceivers(tuple[bytes, Segment | None]):
    """A message that holds, or only names, classes of the script that are costly to send."""

    classes: list[str]


def encode(value: object, what: str = "the value") -> tuple[bytes, Segment | None]:
    """Snapshot a value: later changes to it do not reach the message.

    Raises `TypeError` if it cannot be pickled, naming the part at fault by its path from `what`.
    """
    kind = type(value)
    if kind in _SCALARS or (kind in _STRINGS and len(value) <= _SHORT):  # type: ignore[arg-type]
        data = pickle.dumps(value, PROTOCOL)
        if len(data) <= INLINE_LIMIT:
            return data, None
    return _pack(_pickle(value, what, script.Pickler(Pickled())))


def encode_call(
    args: tuple[Any, ...], kwargs: dict[str, Any], receivers: script.Receivers | None = None
) -> tuple[bytes, Segment | None]:
    """Return `encode((args, kwargs))`, but with errors that name the argument at fault.

    If the result is a `ForReceivers`, it may rely on classes that `receivers` now have.
    """
    for value in (*args, *kwargs.values()) if kwargs else args:
        kind = type(value)
        if kind not in _SCALARS and (kind not in _STRINGS or len(value) > _SHORT):
            break
    else:
        data = pickle.dumps((args, kwargs), PROTOCOL)
        if len(data) <= INLINE_LIMIT:
            return data, None
    pickler = script.Pickler(Pickled(), receivers=receivers)
    message = _pack(_pickle((args, kwargs), None, pickler))
    if pickler.costly_classes:
        message = ForReceivers(message)
        message.classes = pickler.costly_classes
    return message


def encode_constructor(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[bytes, Segment | None]:
    """As `encode_call`, but even instances bring the script's changed globals along."""
    return _pack(_pickle((args, kwargs), None, script.Pickler(Pickled(), updates=True)))


def decode(data: bytes, memory: memoryview | None) -> Any:
    """Rebuild a value. `memory` is `segment.map()`, which large arrays and tensors then keep."""
    if data and data[0] == _PICKLE_OPCODE:
        return loads(data)
    if data[:1] == _PACKED:
        view = memoryview(data)
        pickled, *buffers = (view[start:end] for start, end in _unpack(view))
        return loads(pickled, map(bytearray, buffers))
    if data != _IN_SEGMENT:
        raise ValueError(f"not an encoded value: it starts with {data[:8]!r}")
    if memory is None:
        raise ValueError(
            "the value's shared memory is missing: a process on its way was out of memory or of "
            "descriptors (ulimit -n)"
        )
    (start, end), *spans = _unpack(memory)
    return loads(memory[start:end], _buffers(memory, spans))


def flatten(data: bytes, segment: Segment | None) -> list[bytes]:
    """Return a message as pieces of at most `INLINE_LIMIT` bytes, to store or to send by RPC."""
    return [data] if segment is None else [data, *segment.chunks(INLINE_LIMIT)]


def load_flat(pieces: Sequence[FlatPiece]) -> Any:
    """Rebuild a value from what `flatten` gave."""
    if not pieces:
        raise ValueError("not an encoded value: it has no pieces")
    data, *chunks = (piece for piece in pieces if isinstance(piece, bytes))
    if not chunks:
        return decode(data, None if isinstance(pieces[-1], bytes) else pieces[-1])
    memory = mmap.mmap(-1, sum(map(len, chunks)), mmap.MAP_PRIVATE)
    for chunk in chunks:
        memory.write(chunk)
    return decode(data, memoryview(memory))


def _buffers(memory: memoryview, spans: list[parts.Span]) -> list[memoryview]:
    """Return a segment's buffers, such that keeping one holds little more than its own memory."""
    total = len(memory)
    limit = _copy_limit(sorted(end - start for start, end in spans), total)
    large = [(start, end) for start, end in spans if end - start >= limit]
    in_place = {
        (start, end): memory[start:end]
        for start, end in large
        if 2 * (end - start) >= total or total <= parts.MIN_SIZE
    }
    if len(in_place) < len(large) and (views := parts.divide(memory, large)):
        in_place = dict(zip(large, views, strict=True))
    parts.forget(memory)
    return [in_place.get(span) or private_copy(memory[slice(*span)], _ALIGNMENT) for span in spans]


def _copy_limit(sizes: list[int], total: int) -> float:
    """Return the size below which a buffer is copied out of a segment of `total` bytes.

    A buffer that is used in place holds a mapping and a file while it is kept. So copy each that
    could have travelled without a segment, unless it is much of this one, and also the next larger
    ones while they add up to little. `sizes` are those of all the buffers, ascending.
    """
    sums = zip(sizes, itertools.accumulate(sizes), strict=True)
    too_costly = next((size for size, copied in sums if copied > total * _COPIED_SHARE), total)
    return max(too_costly, min(INLINE_LIMIT, total * _SMALL_SHARE))


def _pickle(value: Any, what: str | None, pickler: script.Pickler) -> Pickled:
    """Pickle a value called `what`, or a call's `(args, kwargs)` if that is None."""
    try:
        pickler.dump(value)
    except MemoryError:
        raise
    except Exception as error:
        roots = pickle_errors.arguments(*value) if what is None else [(what, value)]
        raise TypeError(pickle_errors.describe(roots, error)) from error
    return pickler.output


def _pack(pickled: Pickled) -> tuple[bytes, Segment | None]:
    if not pickled.buffers and pickled.size <= INLINE_LIMIT:
        return b"".join(pickled.pieces), None
    pieces, size = _lay_out(pickled)
    if size <= INLINE_LIMIT:
        return b"".join(pieces), None
    writer = SegmentWriter(size)
    for piece in pieces:
        writer.write(piece)
    return _IN_SEGMENT, writer.finish()


def _lay_out(pickled: Pickled) -> tuple[list[Piece], int]:
    """Return the packed form, uncopied, and its size."""
    sizes = [pickled.size, *map(len, pickled.buffers)]
    header = _HEADER.pack(_PACKED, len(sizes)) + struct.pack(f"<{len(sizes)}Q", *sizes)
    pieces: list[Piece] = [header, bytes(-len(header) % _ALIGNMENT), *pickled.pieces]
    end = round_up(len(header), _ALIGNMENT) + pickled.size
    for buffer in pickled.buffers:
        if padding := -end % _ALIGNMENT:
            pieces.append(bytes(padding))
        pieces.append(buffer)
        end += padding + len(buffer)
    return pieces, end


def _unpack(packed: memoryview) -> list[parts.Span]:
    """Return where the pickle lies, and then its buffers."""
    try:
        _, count = _HEADER.unpack_from(packed)
        sizes = struct.unpack_from(f"<{count}Q", packed, _HEADER.size)
    except struct.error:
        raise ValueError(f"an encoded value is cut short at {len(packed):,} bytes") from None
    spans = []
    end = _HEADER.size + 8 * count
    for size in sizes:
        start = round_up(end, _ALIGNMENT)
        end = start + size
        spans.append((start, end))
    if end > len(packed):
        raise ValueError(f"an encoded value of {end:,} bytes is cut short at {len(packed):,}")
    return spans
