"""`read_stream`, against a real gRPC server."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from debugger.interruptible import read_stream
from support import WAIT, eventually


def count(request, context):
    """Sends 0 to 2, and then ends as the request says."""
    yield from (b"0", b"1", b"2")
    if request == b"fail":
        context.abort(grpc.StatusCode.NOT_FOUND, "no such mesh")
    cancelled = threading.Event()
    if request == b"hang" and context.add_callback(cancelled.set):
        cancelled.wait(WAIT)


@pytest.fixture
def stream(tmp_path_factory):
    address = f"unix:{tmp_path_factory.mktemp('rpc')}/s"
    methods = {"Count": grpc.unary_stream_rpc_method_handler(count)}
    with ThreadPoolExecutor(2) as pool:
        server = grpc.server(pool, [grpc.method_handlers_generic_handler("Test", methods)])
        server.add_insecure_port(address)
        server.start()
        with grpc.insecure_channel(address) as channel:
            yield channel.unary_stream("/Test/Count")
        server.stop(None).wait(WAIT)
    assert "stream-reader" not in [thread.name for thread in threading.enumerate()]


def test_the_responses_come_in_order_and_then_the_end_or_the_error(stream):
    assert list(read_stream(stream(b"end"))) == [b"0", b"1", b"2"]
    seen = []
    with pytest.raises(grpc.RpcError, match="no such mesh"):
        seen.extend(read_stream(stream(b"fail")))
    assert seen == [b"0", b"1", b"2"]


def test_a_consumer_that_pauses_is_only_one_response_behind():
    class Endless:
        reads, cancelled = 0, False

        def __next__(self):
            self.reads += 1
            return self.reads

        def cancel(self):
            self.cancelled = True

    call = Endless()
    responses = read_stream(call)
    assert [next(responses) for _ in range(3)] == [1, 2, 3]
    eventually(lambda: call.reads >= 4)
    responses.close()
    assert (call.reads, call.cancelled) == (4, True)


def is_interrupted_at(step, responses):
    """Read two responses, with Ctrl-C at that call or return from C. False if there are fewer."""
    steps = itertools.count()

    def watch(frame, event, _):
        is_step = event in ("call", "c_return") and frame.f_code.co_filename != __file__
        if is_step and next(steps) == step:
            raise KeyboardInterrupt

    try:
        sys.setprofile(watch)
        next(responses), next(responses)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def test_ctrl_c_at_any_step_cancels_the_call_and_leaves_its_lock_free(stream):
    for step in itertools.count():
        call = stream(b"hang")
        responses = read_stream(call)
        assert next(responses) == b"0"
        was_interrupted = is_interrupted_at(step, responses)
        responses.close()
        with ThreadPoolExecutor(1) as other_thread:
            assert other_thread.submit(call.cancelled).result(WAIT)
        if not was_interrupted:
            break
    assert step > 2
