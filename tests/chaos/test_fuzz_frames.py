"""Any bytes on a Unix link, or in a packed value, give frames and values or else a clear end."""

import contextlib
import itertools
import os
import pickle
import socket
import struct

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mesh_api.v1.common_pb2 import ProcId
from mesh_api.v1.endpoints_pb2 import FRAME_KIND_HELLO, Frame, FrameKind
from mesh_client import this_host
from mesh_client.calls.scope import here
from mesh_server.model.limits import MAX_FRAME
from mesh_server.transport import codec
from mesh_server.transport.unix.link import Splitter
from support import WAIT, Runner
from support.fuzzing import fuzz

NOBODY = 60_000
"""The first of some ids that nothing in the job has."""


def prefixed(frame):
    return struct.pack("<I", len(frame)) + frame


noise = st.binary(max_size=40)
streams = st.lists(noise | noise.map(prefixed), max_size=6).map(b"".join)


@fuzz(200)
@given(streams, st.lists(st.integers(0, 30), max_size=8))
def test_a_splitter_gives_back_the_stream_up_to_a_frame_that_is_cut_or_too_large(stream, reads):
    splitter, frames = Splitter(), []
    try:
        for start, end in itertools.pairwise([0, *itertools.accumulate(reads), 1000]):
            frames += splitter.feed(stream[start:end])
    except ValueError as error:
        size = int(str(error).split()[3])
        assert size > MAX_FRAME and struct.pack("<I", size) in stream
    else:
        rest = stream[sum(4 + len(frame) for frame in frames) :]
        assert len(rest) < 4 or len(rest) - 4 < struct.unpack_from("<I", rest)[0] <= MAX_FRAME
    assert stream.startswith(b"".join(map(prefixed, frames)))


@fuzz(100)
@given(st.lists(st.binary(max_size=200), min_size=1, max_size=4), st.integers(1, 1000))
def test_a_packed_value_comes_back_whole_or_not_at_all(blobs, missing):
    data, _ = codec.encode(
        [pickle.PickleBuffer(bytearray(blob * 500)) for blob in [b"x" * 200, *blobs]]
    )
    assert data.startswith(b"P")
    assert list(map(bytes, codec.decode(data, None)))[1:] == [blob * 500 for blob in blobs]
    with pytest.raises(ValueError, match="cut short"):
        codec.decode(data[:-missing], None)


@fuzz(200)
@given(
    st.integers(0, 5) | st.integers(0, 2**32 - 1),
    st.lists(st.integers(0, 100) | st.integers(0, 2**64 - 1), max_size=5),
    st.integers(0, 600),
)
def test_a_packed_header_gives_parts_of_its_sizes_or_is_cut_short(count, sizes, length):
    data = struct.pack(f"<c3xI{len(sizes)}Q", b"P", count, *sizes) + bytes(length)
    try:
        parts = codec._unpack(memoryview(data))
    except ValueError as error:
        assert "cut short" in str(error)
    else:
        assert [end - start for start, end in parts] == [*sizes, *[0] * count][:count]


@pytest.fixture(scope="module")
def worker(job):
    """A worker's pid, its handle, and the link sockets of all three kinds of process in the job."""
    if not here().ctx.proc.job_dir.unix_links:
        pytest.skip("this transport has no Unix links")
    runner = this_host().spawn_procs().spawn("runner", Runner)
    pid = runner.run.call_one(os.getpid).get(WAIT)
    job_dir, ids = here().ctx.proc.job_dir, [None, here().ctx.proc.id]
    ids.append(runner.run.call_one(lambda: here().ctx.proc.id).get(WAIT))
    yield pid, runner, list(map(job_dir.link_socket, ids))
    assert job == []


unknown = st.integers(NOBODY, NOBODY + 3)
frames = st.builds(
    Frame,
    kind=st.sampled_from([*FrameKind.values(), 99]),
    actor_mesh=unknown,
    call_id=unknown,
    sequence=st.integers(0, 3),
    credit=st.integers(0, 2**40),
    segment_size=st.sampled_from([0, 0, 0, 1 << 40]),
    payload=noise,
).map(lambda frame: prefixed(frame.SerializeToString()))
HELLO = Frame(kind=FRAME_KIND_HELLO, source=ProcId(mesh=NOBODY)).SerializeToString()
NO_FRAME = prefixed(b"\xff")


@fuzz(100)
@given(st.integers(0, 2), st.booleans(), st.lists(frames, max_size=4), streams)
@example(2, False, [prefixed(Frame(kind=FRAME_KIND_HELLO).SerializeToString())], b"")
def test_garbage_on_a_unix_link_ends_only_that_link(worker, which, greets, sensible, garbage):
    pid, runner, paths = worker
    with socket.socket(socket.AF_UNIX) as link, contextlib.suppress(ConnectionError):
        link.settimeout(WAIT)
        link.connect(paths[which])
        link.sendall(b"".join([prefixed(HELLO) * greets, *sensible, garbage, NO_FRAME]))
        if garbage:  # It may have begun a frame that takes in all the rest.
            link.shutdown(socket.SHUT_WR)
        while link.recv(4096):
            pass
    assert runner.run.call_one(os.getpid).get(WAIT) == pid
