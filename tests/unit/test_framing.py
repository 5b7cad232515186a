"""How frames are put on a Unix link or into the batches of a gRPC stream, and found again."""

import asyncio
import gc
import itertools
import random
import struct
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mesh_api.v1.endpoints_pb2 import Batch, DeliverRequest, Frame
from mesh_server.model.limits import CHUNK, MAX_FRAME
from mesh_server.transport.bulk import segments
from mesh_server.transport.grpc.link import GrpcLink, Packer, Unpacker
from mesh_server.transport.unix.framing import Splitter
from support import fail

FRAMES = st.lists(st.binary(max_size=12) | st.binary(min_size=250, max_size=300), max_size=12)
PAYLOAD_SIZES = st.sampled_from([0, 1, 100, CHUNK // 2, CHUNK])
SEGMENT_SIZES = st.sampled_from([0, 0, 0, 1, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK + 7])
NOISE = random.Random(0).randbytes(3 * CHUNK)


@pytest.fixture(scope="module", autouse=True)
def _empty_pool():
    yield
    segments.trim(0)


def prefixed(frame):
    return struct.pack("<I", len(frame)) + frame


@settings(deadline=None)
@given(FRAMES, st.lists(st.integers(0, 400), max_size=40))
def test_each_frame_comes_out_with_its_last_byte_wherever_the_stream_is_cut(frames, reads):
    stream = b"".join(map(prefixed, frames))
    ends = list(itertools.accumulate(4 + len(frame) for frame in frames))
    splitter, found = Splitter(), []
    for start, end in itertools.pairwise([0, *itertools.accumulate(reads), len(stream) + 16_000]):
        found += splitter.feed(stream[start:end])
        assert found == frames[: sum(each <= end for each in ends)]
    assert found == frames and all(type(frame) is bytes for frame in found)


@settings(deadline=None, max_examples=30)
@given(FRAMES)
def test_a_stream_may_come_one_byte_at_a_time(frames):
    splitter, stream = Splitter(), b"".join(map(prefixed, frames))
    assert [frame for byte in stream for frame in splitter.feed(bytes([byte]))] == frames


@settings(deadline=None)
@given(st.integers(MAX_FRAME + 1, 2**32 - 1), st.integers(0, 3))
def test_a_length_past_the_limit_is_refused_before_its_body_comes(size, cut):
    splitter, header = Splitter(), struct.pack("<I", size)
    assert splitter.feed(prefixed(b"fine") + header[:cut]) == [b"fine"]
    with pytest.raises(ValueError, match=f"{size} bytes"):
        splitter.feed(header[cut:])


def test_a_frame_at_the_limit_passes():
    splitter, stream = Splitter(), prefixed(bytes(MAX_FRAME))
    found = [splitter.feed(stream[at : at + CHUNK]) for at in range(0, len(stream), CHUNK)]
    assert not any(found[:-1]) and list(map(len, found[-1])) == [MAX_FRAME]


def segment_of(data):
    writer = segments.SegmentWriter(len(data))
    writer.write(data)
    return writer.finish()


def encoded(**fields):
    return Frame(**fields).SerializeToString()


def batches_of(packer):
    while packer.fill(batch := Batch()):
        yield Batch.FromString(batch.SerializeToString())


@settings(deadline=None, max_examples=50)
@given(st.lists(st.tuples(PAYLOAD_SIZES, SEGMENT_SIZES, st.integers(0, 3)), max_size=8))
def test_frames_and_segments_survive_batching_whenever_the_stream_takes_them(steps):
    packer, unpacker, sent, received = Packer(), Unpacker(), [], []

    def carry(count):
        for batch in itertools.islice(batches_of(packer), count):
            assert len(batch.chunk) <= CHUNK and sum(map(len, batch.frames[:-1])) < CHUNK
            for frame, segment in unpacker.feed(batch):
                received.append(
                    (frame.sequence, frame.payload, segment and segment.map().tobytes())
                )

    for number, (payload_size, segment_size, batches) in enumerate(steps):
        payload, data = NOISE[:payload_size], NOISE[number : number + segment_size] or None
        frame = encoded(sequence=number, payload=payload, segment_size=segment_size)
        packer.queue.append((frame, data and segment_of(data)))
        sent.append((number, payload, data))
        carry(batches)
    carry(None)
    assert received == sent


def test_small_frames_that_wait_share_one_batch():
    packer = Packer()
    packer.queue.extend((encoded(sequence=number), None) for number in range(1000))
    assert [len(batch.frames) for batch in batches_of(packer)] == [1000]


@pytest.mark.parametrize(
    ("batches", "named"),
    [
        ([Batch(chunk=b"stray")], "no segment"),
        ([Batch(frames=[encoded(segment_size=2)]), Batch(chunk=b"abc")], "no segment"),
        ([Batch(frames=[encoded(segment_size=2), encoded()])], "middle of a segment"),
        (
            [Batch(frames=[encoded(segment_size=2)]), Batch(chunk=b"a"), Batch(frames=[encoded()])],
            "middle of a segment",
        ),
    ],
    ids=["stray chunk", "long chunk", "frame before the chunks", "frame between chunks"],
)
def test_batches_out_of_order_are_refused(batches, named):
    unpacker = Unpacker()
    for batch in batches[:-1]:
        assert list(unpacker.feed(batch)) == []
    with pytest.raises(ValueError, match=named):
        list(unpacker.feed(batches[-1]))


def test_a_batched_frame_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="too large"):
        list(Unpacker().feed(Batch(frames=[encoded(payload=bytes(MAX_FRAME))])))


def test_a_link_that_ends_in_the_middle_of_a_segment_lets_go_of_it():
    async def end_early():
        link = GrpcLink(asyncio.get_running_loop(), DeliverRequest, fail)
        link.receiver = SimpleNamespace(on_close=lambda reason: None)
        gc.collect()  # An earlier test's garbage may hold descriptors.
        segments.trim(0)
        before = psutil.Process().num_fds()
        link.handle(DeliverRequest(batch=Batch(frames=[encoded(segment_size=2 * CHUNK)])))
        assert psutil.Process().num_fds() > before
        link.close("its host was lost")
        segments.trim(0)
        assert psutil.Process().num_fds() <= before

    asyncio.run(end_early())
