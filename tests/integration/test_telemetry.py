"""Spans, log records and metrics, as a collector and a timeline get them from real scripts."""

import collections
import itertools
import json
import os
import socket
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mesh_client import traced
from mesh_client.telemetry import settings
from mesh_client.telemetry.rows import MAX_ROWS, Rows
from support import eventually, otlp
from support.otlp import labels

PROTOCOLS = ["grpc", "http/protobuf"]

ACTORS = """
import asyncio, logging, subprocess
from mesh_client import attach_to_workers, concurrent_endpoint, get_meter, span, traced

@traced
def helper():
    logging.getLogger("app").warning("step %d", 7)

class Worker(Actor):
    def __init__(self):
        logging.getLogger("app").addHandler(logging.NullHandler())

    @endpoint
    def outer(self, other):
        other.inner.call_one().get()

    @endpoint
    def inner(self):
        helper()
        get_meter().create_counter("steps").add(3)

    @endpoint(instrument=False)
    def quiet(self):
        with span("inside quiet"):
            pass

    @endpoint
    def fail(self):
        raise KeyError("no such shard")

    def __cleanup__(self, error):
        with span("cleanup") as mine:
            mine.set_attribute("loss", float("nan"))

class Meeting(Actor):
    def __init__(self, count):
        self.barrier = asyncio.Barrier(count)

    @concurrent_endpoint
    @traced(name="waiting")
    async def meet(self):
        await self.barrier.wait()

def two_hosts():
    env = {k: v for k, v in os.environ.items() if not k.startswith(("OTEL_", "MESH_TRACE"))}
    command = [sys.executable, *"-m mesh_client.cli host --listen 127.0.0.1:0 --until-eof".split()]
    global agents
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    agents = [subprocess.Popen(command, env=env, text=True, **pipes) for _ in range(2)]
    addresses = [agent.stdout.readline().split()[-1] for agent in agents]
    return attach_to_workers(workers=addresses, ca=None)
"""


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("OTEL_", "MESH_TRACE"))]:
        monkeypatch.delenv(name)


def with_actors(source):
    return ACTORS + textwrap.dedent(source)


def test_off_loads_no_opentelemetry(run):
    source = """
        def work():
            with span("block") as mine:
                mine.set_attribute("key", 1)
            return [name for name in sys.modules if name.startswith("opentelemetry")]

        say(start_runners().run.call_one(traced(work)).get(), work())
        with mesh_client.get_tracer().start_as_current_span("mine") as mine:
            say(mine.is_recording())
        get_meter().create_counter("steps").add(1)
    """
    assert run(with_actors(source)).succeed() == ["[] []", "False"]


@pytest.mark.parametrize(
    ("protocol", "hosts"),
    [("grpc", "two_hosts().spawn_procs()"), ("http/protobuf", "this_host().spawn_procs({'n': 2})")],
)
def test_a_collector_gets_one_trace_with_its_logs_and_metrics(run, protocol, hosts):
    source = f"""
        with span("script"):
            procs = {hosts}.flatten("n")
            workers = procs.spawn("workers", Worker)
            workers.slice(n=0).outer.call_one(workers.slice(n=1)).get()
            workers.quiet.call().get()
            workers.fail.call().exception()
            meeting = procs.slice(n=0).spawn("meeting", Meeting, 2)
            meeting.meet.options(timeout=0.01).call_one().exception()
    """
    with otlp.receiving(protocol) as got:
        run(with_actors(source), env=got.env).succeed()
    names = ["script", "call workers.outer", "workers.outer", "call workers.inner", "workers.inner"]
    chain = [span for name in [*names, "helper"] for span in got.spans(name)]
    assert [span.parent_span_id for span in chain[1:]] == [span.span_id for span in chain[:-1]]
    assert len({span.trace_id for span in chain}) == 1
    assert [labels(span).get("actormesh.rank") for span in chain] == [None, None, 0, 0, 1, 1]

    (log,) = [log for log in got.logs() if log.body.string_value == "step 7"]
    assert (log.span_id, log.severity_text) == (chain[-1].span_id, "WARNING")
    assert [event.name for event in chain[-1].events] == ["step 7"]

    assert got.spans("workers.quiet") == got.spans("call workers.quiet") == []
    assert [span.parent_span_id for span in got.spans("inside quiet")] == [chain[0].span_id] * 2
    assert len(got.spans("cleanup")) == 2
    failed = [span.status.message for span in got.spans("workers.fail")]
    assert failed == ["KeyError: 'no such shard'"] * 2

    def outcomes(metric, field):
        return {
            (labels(each)["actormesh.endpoint"], labels(each)["actormesh.outcome"]): field(each)
            for each in got.points(metric)
        }

    expected = {(name, "ok"): 1 for name in ("outer", "inner", "quiet")} | {("fail", "error"): 1}
    calls = expected | {("meet", "abandoned"): 1}
    assert outcomes("actormesh.calls", lambda point: point.as_int) == calls
    assert outcomes("actormesh.call.duration", lambda point: point.count) == calls
    executions = outcomes("actormesh.execution.duration", lambda point: point.count)
    assert expected.items() <= executions.items()
    assert got.points("steps")[-1].as_int == 3


def test_a_stream_is_one_call_and_lends_its_span_to_no_other(run):
    source = """
        class Source(Actor):
            @endpoint
            def items(self, count):
                for item in range(count):
                    with span("item"):
                        yield item

            @endpoint(instrument=False)
            def between(self):
                with span("between"):
                    pass

        source = this_host().spawn_procs().spawn("source", Source)
        say(len(list(source.items.iter(2))))
        for _ in source.items.iter(10**9):
            source.between.call_one().get()
            break
    """
    with otlp.receiving("grpc") as got:
        assert run(with_actors(source), env=got.env).succeed() == ["2"]
    calls, runs = got.spans("call source.items"), got.spans("source.items")
    for spans in (calls, runs):
        assert sorted(labels(each)["actormesh.outcome"] for each in spans) == ["abandoned", "ok"]
    assert {each.parent_span_id for each in runs} == {each.span_id for each in calls}
    assert {each.parent_span_id for each in got.spans("item")} == {each.span_id for each in runs}
    assert [each.parent_span_id for each in got.spans("between")] == [b""]


def test_gauges_show_queue_depth_and_restarts(run):
    source = """
        procs = this_host().spawn_procs(name="pool")
        runners = procs.spawn("runners", Runner)
        runners.initialized.get()
        procs.respawn(all=True).get()
        for _ in range(4):
            runners.run.broadcast(hang, "busy")
        hang()
    """
    with otlp.receiving("grpc") as got:
        script = run(source, env=got.env | {"OTEL_METRIC_EXPORT_INTERVAL": "50"})

        def readings(name):
            return {(labels(each)["actormesh.mesh"], each.as_int) for each in got.points(name)}

        eventually(lambda: ("runners", 3) in readings("actormesh.queue.depth"))
        eventually(lambda: ("pool", 1) in readings("actormesh.restarts"))
        script.process.kill()
        script.wait()


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("hangs", [False, True], ids=["dead", "hanging"])
def test_a_bad_collector_holds_nothing_up_and_costs_one_line(run, protocol, hangs):
    source = """
        procs = this_host().spawn_procs({"n": 2})
        workers = procs.spawn("workers", Worker)
        for _ in range(50):
            workers.inner.call().get()
        procs.stop(timeout=3600).get()
        say("stopped")
    """
    # Whatever waited for an export would outlast the test.
    patient = {"OTEL_EXPORTER_OTLP_TIMEOUT": "3600", "OTEL_BSP_MAX_QUEUE_SIZE": "8"}
    patient |= {"OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "4", "OTEL_MESH_FLUSH_TIMEOUT": "500"}
    with socket.socket() as collector:
        collector.bind(("127.0.0.1", 0))
        if hangs:
            collector.listen()
        env = otlp.variables(collector.getsockname()[1], protocol) | patient
        script = run(with_actors(source), env=env)
        assert (script.wait(), script.stdout) == (0, "stopped\n")
    (line,) = script.complaints.splitlines()
    assert "telemetry may be lost" in line


def test_the_users_provider_and_logging_stay_theirs(run, tmp_path):
    source = """
        import logging
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider

        runners = start_runners()
        trace.set_tracer_provider(mine := TracerProvider())
        logging.basicConfig(stream=sys.stdout, format="mine: %(message)s")
        logging.warning(trace.get_tracer_provider() is mine)
        with trace.get_tracer("app").start_as_current_span("theirs") as theirs:
            there = runners.run.call_one(lambda: trace.get_current_span().context.trace_id).get()
        say(there == theirs.context.trace_id)
    """
    script = run(source, env={"MESH_TRACE": str(tmp_path / "trace.json")})
    assert script.succeed() == ["mine: True", "True"]


def assert_nested(intervals):
    for (start, end), (other_start, other_end) in itertools.permutations(intervals, 2):
        assert not start < other_start < end < other_end


def test_the_timeline_holds_spans_that_a_proc_sends_as_it_exits(run, tmp_path):
    source = """
        def put_off_deliveries():
            from mesh_client.telemetry.api import current_recorder
            ending = current_recorder()._timeline._ending
            sink = current_recorder().trace_sink
            deliver = sink.deliver
            sink.deliver = lambda events: ending.wait() and deliver(events)

        procs = this_host().spawn_procs({"gpus": 2}, bootstrap=put_off_deliveries)
        procs.spawn("runners", Runner).run.call(int).get()
    """
    path = tmp_path / "trace.json"
    run(source, env={"MESH_TRACE": str(path)}).succeed()
    assert [event["name"] for event in json.loads(path.read_text())].count("runners.run") == 2


def test_the_timeline_holds_every_rank_of_every_host(run, tmp_path):
    source = f"""
        with span("before the job"):
            pass
        procs = two_hosts().spawn_procs()
        workers = procs.spawn("workers", Worker)
        workers.inner.call().get()
        nested = lambda: this_host().spawn_procs().spawn("nested", Worker).inner.call().get()
        procs.slice(hosts=1).spawn("runner", Runner).run.call_one(nested).get()
        procs.stop().get()
        meeting = this_host().spawn_procs().spawn("meeting", Meeting, {MAX_ROWS + 6})
        for call in [meeting.meet.call_one() for _ in range({MAX_ROWS + 6})]:
            call.get()
        mesh_client.local_proc_mesh(gpus=1).spawn("guest", Worker).inner.broadcast()
    """
    path = tmp_path / "trace.json"
    run(with_actors(source), env={"MESH_TRACE": str(path)}).succeed()
    events = json.loads(path.read_text(), parse_constant=pytest.fail)

    def named(name, phases="X"):
        return [event for event in events if event["name"] == name and event["ph"] in phases]

    procs = {event["pid"]: event["args"]["name"] for event in named("process_name", "M")}
    tracks = {event["tid"]: event["args"]["name"] for event in named("thread_name", "M")}
    (call,), executions = named("call workers.inner"), named("workers.inner")
    assert procs[call["pid"]] == procs[named("before the job")[0]["pid"]] == "controller"
    assert len({event["pid"] for event in executions}) == 2
    assert sorted(tracks[event["tid"]][-3:] for event in executions) == ["[0]", "[1]"]
    assert call["flow_out"]
    assert [(each["bind_id"], each["flow_in"]) for each in executions] == [
        (call["bind_id"], True)
    ] * 2
    assert len(named("nested.inner")) == len(named("guest.inner")) == 1
    assert len(named("cleanup")) == len(named("step 7", "i")) == 4
    assert len(named("meeting.meet", "Xb")) == len(named("waiting", "Xe")) == MAX_ROWS + 6
    assert named("meeting.meet", "b")
    for track in tracks:
        slices = [event for event in events if event["ph"] == "X" and event["tid"] == track]
        assert_nested([(event["ts"], event["ts"] + event["dur"]) for event in slices])


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5)), max_size=40))
def test_spans_in_one_row_never_cross(steps):
    rows, running, drawn = Rows(), [], collections.defaultdict(list)
    for now, (starts, pick) in enumerate([*steps, *[(False, 0)] * len(steps)], start=1):
        if starts:
            rows.start(now, running[pick] if pick < len(running) else 0, now)
            running.append(now)
        elif running:
            start = running.pop(pick % len(running))
            row, end = rows.end(start, start, now)
            assert end == now
            drawn[row].append((start, end))
    assert rows.is_idle
    for intervals in drawn.values():
        assert_nested(intervals)


def test_a_timeline_that_cannot_be_written_is_refused_at_the_start(run):
    script = run("this_host()", env={"MESH_TRACE": "missing/trace.json"})
    assert script.wait() == 1
    assert "MESH_TRACE names this file" in script.stderr


def test_exporters_that_a_site_asks_for_and_are_missing_cost_one_warning(run):
    source = """
        import importlib.metadata as metadata
        installed = metadata.entry_points
        metadata.entry_points = lambda **k: [] if "otlp" in k.get("name", "") else installed(**k)
        this_host()
        os.environ["OTEL_METRICS_EXPORTER"] = "none"  # In the procs, that one would be found.
        say(*start_runners(2).run.call(int).get().values())
        say(len(mesh_client.calls.hooks.on_send))
    """
    env = {"OTEL_TRACES_EXPORTER": "Zipkin", "OTEL_METRICS_EXPORTER": "otlp"}
    env |= {"OTEL_LOGS_EXPORTER": "otlp", "OTEL_EXPORTER_OTLP_LOGS_PROTOCOL": "http/json"}
    script = run(source, env=env)
    assert (script.wait(), script.stdout) == (0, "0 0\n0\n")
    (line,) = script.complaints.splitlines()
    assert all(each in line for each in ("'zipkin'", "actormesh[otlp]", "http/json"))


def test_a_filter_that_hides_secrets_applies_to_what_is_recorded(run):
    source = """
        import logging

        def hide(record):
            record.msg = record.msg.replace("hunter2", "***")
            return True

        logging.basicConfig(stream=sys.stdout)
        logging.root.handlers[0].addFilter(hide)
        logging.getLogger("app").addFilter(lambda record: "private" not in record.msg)
        this_host()
        with mesh_client.span("login"):
            logging.getLogger("app").warning("password hunter2")
            logging.getLogger("app").warning("private key")
    """
    script = run(source, env={"MESH_TRACE": "trace.json"})
    script.succeed()
    events = json.loads((script.directory / "trace.json").read_text())
    assert [event["name"] for event in events if event["ph"] == "i"] == ["password ***"]


def test_which_variables_turn_it_on():
    endpoint = {"OTEL_EXPORTER_OTLP_LOGS_ENDPOINT": "http://collector"}
    exporters = settings.read(endpoint, None).exporters
    assert exporters == {"traces": [], "metrics": [], "logs": ["otlp_proto_grpc"]}
    for off in ({"OTEL_LOGS_EXPORTER": "none"}, {"OTEL_SDK_DISABLED": "true"}):
        assert settings.read(endpoint | off, None) is None
    assert settings.read({"OTEL_SERVICE_NAME": "mine"}, None) is None


def test_a_host_with_its_own_collector_gets_none_of_the_spawners_headers(monkeypatch):
    inherited = settings.Inherited(1, False, {"OTEL_EXPORTER_OTLP_HEADERS": "key=secret"})
    own = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://near"}
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", env := own | inherited.to_environ())
        assert settings.inherit() == inherited
    assert env == own


@pytest.mark.parametrize("wrong", ["a name", lambda: (yield)])
def test_traced_refuses_what_it_cannot_time(wrong):
    with pytest.raises(TypeError, match=r"traced\(name=|generator"):
        traced(wrong)


@pytest.mark.parametrize("procs", ["this_host().spawn_procs()", "local_proc_mesh(gpus=1)"])
def test_a_handler_may_log_and_call_in_the_middle_of_any_recording(run, tmp_path, procs):
    source = f"""
        import faulthandler, logging
        from mesh_client import get_meter, local_proc_mesh, span

        faulthandler.dump_traceback_later(100, exit=True)
        logging.getLogger("app").addHandler(logging.NullHandler())
        runner, meter = {procs}.spawn("runner", Runner), get_meter()
        runner.run.call_one(int).get()

        def handler(frame, event, _):
            # The first visit to each place where Python would run a signal handler.
            place = frame.f_code, frame.f_lasti, frame.f_back and frame.f_back.f_code
            if event in ("call", "c_return") and place not in places:
                places.add(place)
                logging.getLogger("app").warning("interrupted")
                assert runner.run.call_one(int).get(20) == 0

        places = set()
        with span("outer"):
            sys.setprofile(handler)
            with span("inner") as inner:
                inner.set_attribute("key", 1)
                logging.getLogger("app").warning("working")
                meter.create_counter("steps").add(1)
                runner.run.broadcast(int)
                runner.run.call(int).get()
            sys.setprofile(None)
        say(len(places) + 1)
    """
    path = tmp_path / "trace.json"
    with otlp.receiving("grpc") as got:
        env = {"MESH_TRACE": str(path), "OTEL_METRIC_EXPORT_INTERVAL": "20"}
        (calls,) = run(source, env=got.env | env).succeed()
    spans = [event for event in json.loads(path.read_text()) if event["ph"] in "Xb"]
    assert [span["name"] for span in spans].count("call runner.run") == int(calls) + 2 > 100
