"""Shared memory: a memfd is written again only once no process can reach it."""

import contextlib
import errno
import gc
import itertools
import os
import resource
import socket
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mesh_server.transport.bulk import files, in_place, memory, parts, segments
from mesh_server.transport.bulk.segments import POOL_SIZE, Segment, SegmentWriter, trim

MB = 1 << 20

RECEIVER = """
import os, socket, sys
from mesh_server.transport.bulk.segments import Segment

link = socket.socket(fileno=int(sys.argv[1]))
while True:
    command, fds, _, _ = socket.recv_fds(link, 64, 1)
    if not command:
        break
    if fds:
        view = Segment(fds[0], int(command)).map()
    elif command == b"write":
        view[0] = 255
    elif command == b"fork" and os.fork():
        os._exit(0)
    elif command == b"drop":
        view = None
    link.send(b"%d %d" % (view[0], view[-1]) if view else b"none")
"""


@pytest.fixture(autouse=True)
def _own_pool(monkeypatch):
    gc.collect()
    monkeypatch.setattr(segments, "_pool", segments._Pool())


@pytest.fixture
def receiver():
    """A process that maps what it is sent, and a function that gives it an order."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    ours.settimeout(30)
    with theirs:
        command = [sys.executable, "-c", RECEIVER, str(theirs.fileno())]
        process = subprocess.Popen(command, pass_fds=[theirs.fileno()])

    def ask(order):
        if isinstance(order, Segment):
            socket.send_fds(ours, [b"%d" % order.size], [order.fd])
        else:
            ours.send(order)
        return ours.recv(64)

    with process, ours:
        yield process, ask


def filled(byte, size=2 * MB):
    writer = SegmentWriter(size)
    writer.write(bytes([byte]) * size)
    return writer.finish()


def inode(segment):
    return os.fstat(segment.fd).st_ino


def descriptors():
    count = 0
    for link in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            count += "memfd:actormesh" in os.readlink(link)
    return count


def mappings():
    return Path("/proc/self/maps").read_text().count("memfd:actormesh")


@pytest.mark.parametrize("huge_pages", [True, False])
@pytest.mark.parametrize("size", [0, 1, 4097, MB + 1, 5 * MB + 3, 70 * MB + 1])
def test_contents_arrive_in_a_new_and_in_a_reused_file(size, huge_pages, monkeypatch):
    if not huge_pages:
        monkeypatch.setattr(memory, "make_huge", lambda view: False)
    for _ in range(2):
        data = (os.urandom(4099) * (size // 4099 + 1))[:size]
        writer = SegmentWriter(size)
        writer.write(data[: size // 3])
        assert writer.remaining == size - size // 3
        writer.write(memoryview(data)[size // 3 :])
        segment = writer.finish()
        assert bytes(segment.map()) == data
        chunks = list(segment.chunks(MB))
        assert b"".join(chunks) == data
        assert all(0 < len(chunk) <= MB for chunk in chunks)
        del segment


def test_a_file_is_reused_only_once_its_segment_is_gone():
    segment = filled(1)
    first = inode(segment)
    assert inode(filled(2)) != first
    del segment
    other, again = filled(3), filled(4)
    assert first in (inode(other), inode(again))


def test_a_segment_cannot_be_written_through():
    segment = filled(1)
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.pwrite(segment.fd, b"x", 0)
    one, two = segment.map(), segment.map()
    one[0] = 9
    assert (one[0], two[0], next(segment.chunks(1))) == (9, 1, b"\x01")


def test_a_mapping_holds_no_descriptor_and_ends_with_its_last_view():
    filled(0)
    before = descriptors(), mappings()
    tail = filled(7).map()[-10:]
    assert (descriptors(), mappings()) == (before[0], before[1] + 1)
    del tail
    assert (descriptors(), mappings()) == before


def test_an_only_receiver_writes_the_file_itself_and_keeps_it_from_reuse():
    segment = filled(1, 5 * MB)
    first, view = inode(segment), segment.take()
    view[0] = 9
    assert next(segment.chunks(1)) == b"\x09"
    del segment
    assert inode(other := filled(2, 5 * MB)) != first
    assert (view[0], view[-1]) == (9, 1)
    del view
    assert inode(filled(3, 5 * MB)) == first != inode(other)


def test_any_number_of_taken_segments_hold_few_descriptors():
    before = descriptors()
    views = [filled(number, 4 * MB).take() for number in range(2 * in_place.MAX_MAPPINGS)]
    segments._pool.reset()
    list(map(parts.forget, views))  # As decoding does.
    assert descriptors() == before + in_place.MAX_MAPPINGS
    for number, view in enumerate(views):
        view[0] += 100
        assert (view[0], view[-1]) == (number + 100, number)
    del views, view
    assert descriptors() == before


def test_a_fork_and_its_parent_do_not_see_each_others_writes_to_a_taken_segment():
    script = """
        import os
        from mesh_server.transport.bulk.segments import SegmentWriter

        writer = SegmentWriter(5 << 20)
        writer.write(bytes(5 << 20))
        view = writer.finish().take()
        view[0] = 1
        gate, opener = os.pipe()
        if not os.fork():
            os.read(gate, 1)
            view[-1] = 3
            print(view[0], view[1], view[-1], flush=True)
            os._exit(0)
        view[1] = 2
        os.write(opener, b"x")
        os.wait()
        print(view[0], view[1], view[-1])
    """
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], text=True)
    assert output.splitlines() == ["1 0 3", "1 2 0"]


def test_a_file_whose_huge_pages_were_slow_asks_for_them_only_once_it_is_reused(monkeypatch):
    asked = []
    monkeypatch.setattr(segments, "_HUGE_PAGE_SECONDS", -1.0)
    monkeypatch.setattr(memory, "make_huge", lambda view: not asked.append(len(view)))
    for byte, expected in enumerate([2 * MB, 16 * MB, 16 * MB], start=1):
        assert bytes(filled(byte, 16 * MB).map()) == bytes([byte]) * 16 * MB
        assert sum(asked) == expected


def test_a_mapping_in_another_process_keeps_the_file(receiver):
    _, ask = receiver
    segment = filled(1)
    first = inode(segment)
    assert ask(segment) == b"1 1"
    assert ask(b"write") == b"255 1"
    assert segment.map()[0] == 1
    del segment
    second = filled(2)
    assert inode(second) != first
    assert ask(b"read") == b"255 1"
    ask(b"drop")
    assert inode(filled(3)) == first


def test_a_descriptor_in_flight_keeps_the_file():
    segment = filled(1)
    first = inode(segment)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        socket.send_fds(ours, [b"x"], [segment.fd])
        del segment
        second = filled(2)
        assert inode(second) != first
    assert inode(filled(3)) == first


def test_a_receivers_fork_keeps_the_file_after_the_receiver_has_gone(receiver):
    process, ask = receiver
    segment = filled(1)
    first = inode(segment)
    ask(segment)
    del segment
    ask(b"fork")
    process.wait(30)
    second = filled(2)
    assert inode(second) != first
    assert ask(b"read") == b"1 1"
    ask(b"drop")
    assert inode(filled(3)) == first


def test_a_killed_receiver_frees_the_file(receiver):
    process, ask = receiver
    segment = filled(1)
    first = inode(segment)
    ask(segment)
    del segment
    process.kill()
    process.wait(30)
    assert inode(filled(2)) == first


def test_a_forked_child_has_a_pool_of_its_own():
    script = """
        import os
        from mesh_server.transport.bulk.segments import SegmentWriter

        def next_inode():
            writer = SegmentWriter(1)
            writer.write(b"x")
            segment = writer.finish()
            return os.fstat(segment.fd).st_ino

        before = len(os.listdir("/proc/self/fd"))
        parents = next_inode()
        if not os.fork():
            print(len(os.listdir("/proc/self/fd")) == before, next_inode() != parents, flush=True)
            os._exit(0)
        os.wait()
        print(next_inode() == parents)
    """
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], text=True)
    assert output.split() == ["True"] * 3


def test_an_abandoned_writer_returns_its_file():
    first = inode(filled(1))
    writer = SegmentWriter(2 * MB)
    writer.write(b"abc")
    del writer
    assert inode(filled(2)) == first


def test_a_file_serves_similar_sizes_but_not_far_smaller_ones():
    large = inode(filled(1, 17 * MB))
    assert inode(filled(1, 2 * MB)) != large
    assert inode(filled(1, 17 * MB + 5000)) == large
    assert inode(filled(1, 12 * MB)) == large


def test_the_pool_is_bounded_and_what_it_forgets_stays_intact():
    before = descriptors()
    views = [filled(number, 5000).map() for number in range(3 * POOL_SIZE)]
    assert descriptors() == before + POOL_SIZE
    assert [view[-1] for view in views] == list(range(3 * POOL_SIZE))


def test_trim_frees_only_files_that_have_long_been_idle():
    before = descriptors()
    view = filled(1).map()
    filled(2)
    trim()
    assert descriptors() == before + 2
    trim(idle_seconds=0)
    assert descriptors() == before + 1
    del view
    trim(idle_seconds=0)
    assert descriptors() == before


def test_threads_never_share_a_file():
    def work(byte):
        for _ in range(100):
            view = filled(byte, 300_000).map()
            trim(idle_seconds=0.001)
            assert bytes(view) == bytes([byte]) * 300_000

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


def interrupted_at(step, action):
    """Raise KeyboardInterrupt at the `step`th call or return in `action`; say if there was one."""
    steps, sources = itertools.count(), (segments.__file__, files.__file__)

    def interrupt(frame, event, argument):
        # Python runs signal handlers on entering a function, and after a call to C.
        checked = event in ("call", "c_return") and frame.f_code.co_filename in sources
        if checked and next(steps) == step:
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def test_an_interrupt_at_any_point_loses_nothing():
    before = descriptors()
    held = filled(1, 5000).map()
    for step in itertools.count():
        if not interrupted_at(step, lambda: (filled(2, 5000), filled(2, 5000), trim())):
            break
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(filled, 3, 5000).result(30).map()[0] == 3
        assert held[0] == 1
        trim(idle_seconds=0)
        assert descriptors() == before + 1, step
    assert step > 20


def test_misuse_of_a_writer_is_named():
    with pytest.raises(ValueError, match="cannot have -1 bytes"):
        SegmentWriter(-1)
    writer = SegmentWriter(4)
    with pytest.raises(ValueError, match="cannot write 5 bytes: 4 remain"):
        writer.write(b"12345")
    writer.write(b"123")
    with pytest.raises(ValueError, match="1 of a segment's 4 bytes are missing"):
        writer.finish()
    writer.write(b"4")
    writer.finish()
    with pytest.raises(ValueError, match="already finished"):
        writer.write(b"")


def test_a_size_past_the_end_of_the_file_is_refused():
    segment = Segment(memory.create_memfd(), 10)
    with pytest.raises(ValueError, match="10 bytes is in a file of 0"):
        segment.map()
    with pytest.raises(ValueError, match="10 bytes is in a file of 0"):
        next(segment.chunks(4))


def test_running_out_of_memory_is_named():
    with pytest.raises(OSError, match="bytes of shared memory: out of memory"):
        SegmentWriter(1 << 50)


def test_running_out_of_descriptors_is_named():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(OSError, match=r"1,000 bytes .* out of file descriptors") as caught:
            SegmentWriter(1000)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert caught.value.errno == errno.EMFILE


@pytest.mark.parametrize("huge_pages", [True, False])
def test_one_write_past_2_gib(huge_pages, monkeypatch):
    if not huge_pages:
        monkeypatch.setattr(memory, "make_huge", lambda view: False)
    size = (2 << 30) + 5
    with open("/dev/zero", "rb") as zeros:
        source = memory.map_file(zeros.fileno(), size, shared=False)
    source[0], source[-1] = 1, 2
    writer = SegmentWriter(size)
    writer.write(source)
    view = writer.finish().map()
    assert (len(view), view[0], view[size // 2], view[-1]) == (size, 1, 0, 2)
