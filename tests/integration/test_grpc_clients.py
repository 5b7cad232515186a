"""A job as other gRPC clients see it, and beside a user's own use of gRPC."""

import asyncio
import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import grpc
import psutil
import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from mesh_client import Actor, current_rank, endpoint, this_host
from support import WAIT, AsyncRunner, Runner, eventually, values

CALL = "mesh_api.v1.Endpoints/Call"
STANDARD = {"grpc.health.v1.Health", "grpc.reflection.v1alpha.ServerReflection"}


class Calculator(Actor):
    @endpoint
    def describe(self, *args, **kwargs):
        return repr((args, kwargs))

    @endpoint
    def share(self, amount):
        return {"share": amount / current_rank().rank, "notes": [True, None, "é"]}

    @endpoint
    def not_json(self):
        return {1, 2}

    @endpoint
    def past_a_double(self):
        return 10**400

    @endpoint(explicit_response_port=True)
    def through_port(self, port, value):
        port.send(value) if value else port.exception(LookupError("nothing to send"))

    def unmarked(self):
        return "private"


@pytest.fixture(scope="module")
def procs(job):
    procs = this_host().spawn_procs({"n": 2})
    procs.spawn("calculators", Calculator).initialized.get(WAIT)
    yield procs
    assert job == []


@pytest.fixture(scope="module")
def job_dir(procs):
    return Path(values(procs.spawn("runners", Runner).run.call(os.getenv, "MESH_JOB_DIR"))[0])


@pytest.fixture
def agent_sockets(job_dir):
    sockets = sorted(set(job_dir.glob("*.sock")) - {job_dir / "host.sock"})
    assert len(sockets) >= 3, "the controller and both procs each have one"
    return sockets


@pytest.fixture
def grpcurl():
    program = shutil.which("grpcurl")
    if program is None:
        (pytest.fail if os.getenv("CI") == "true" else pytest.skip)("grpcurl is not on PATH")

    def grpcurl(socket, *words, request=None):
        data = [] if request is None else ["-d", json.dumps(request)]
        command = [program, "-plaintext", "-emit-defaults", *data, f"unix://{socket}", *words]
        return subprocess.run(command, capture_output=True, text=True, timeout=WAIT)

    return grpcurl


@pytest.fixture
def call(grpcurl, job_dir):
    """Gives the replies to an `Endpoints.Call`, or what grpcurl printed if the RPC failed."""

    def call(endpoint, actor="calculators", **fields):
        request = {"actor": actor, "endpoint": endpoint, **fields}
        ended = grpcurl(job_dir / "host.sock", CALL, request=request)
        return ended.stderr if ended.returncode else json.loads(ended.stdout)["replies"]

    return call


def test_the_coordinator_lists_and_describes_its_services(grpcurl, job_dir):
    ours = {f"mesh_api.v1.{name}" for name in ("Allocation", "Spawn", "Endpoints")}
    listed = grpcurl(job_dir / "host.sock", "list").stdout.split()
    assert set(listed) >= ours | STANDARD
    described = grpcurl(job_dir / "host.sock", "describe")
    assert described.returncode == 0, described.stderr
    assert all(f"{name} is a service" in described.stdout for name in listed)


def test_every_proc_lists_its_services(grpcurl, agent_sockets):
    for socket in agent_sockets:
        assert set(grpcurl(socket, "list").stdout.split()) >= {"mesh_api.v1.Endpoints", *STANDARD}


def test_every_server_says_that_it_is_healthy(grpcurl, job_dir, agent_sockets):
    for socket in (job_dir / "host.sock", *agent_sockets):
        answer = grpcurl(socket, "grpc.health.v1.Health/Check").stdout
        assert json.loads(answer) == {"status": "SERVING"}


def test_json_arguments_arrive_as_python_values(call):
    arguments = {"args": [1, 2.5, "é", None, [True, 3]], "kwargs": {"deep": {"n": -4}}}
    seen = repr(((1, 2.5, "é", None, [True, 3]), {"deep": {"n": -4}}))
    assert call("describe", **arguments) == [{"rank": 0, "value": seen}, {"rank": 1, "value": seen}]


def test_coordinates_narrow_a_call(call):
    assert call("describe", coordinates={"n": 1}) == [{"rank": 1, "value": "((), {})"}]


def test_each_rank_answers_with_its_value_or_its_traceback(call):
    failed, answered = call("share", args=[3])
    assert "ZeroDivisionError" in failed["error"] and "in share" in failed["error"]
    assert answered["value"] == {"share": 3, "notes": [True, None, "é"]}


def test_a_response_port_answers_in_json(call):
    assert [reply["value"] for reply in call("through_port", args=[["x"]])] == [["x"], ["x"]]
    assert "nothing to send" in call("through_port", args=[0])[0]["error"]


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("missing", "no endpoint 'missing'"),
        ("unmarked", "no endpoint 'unmarked'"),
        ("__init__", "no endpoint '__init__'"),
        ("share", "'amount'"),
        ("not_json", "set is not JSON serializable"),
    ],
)
def test_a_call_that_the_actor_cannot_answer_says_why(call, name, named):
    assert [named in reply["error"] for reply in call(name)] == [True, True]


def test_an_answer_that_protobuf_cannot_hold_is_an_error_of_its_rank(call):
    replies = call("past_a_double")
    assert isinstance(replies, list), replies
    assert ["too large" in reply["error"] for reply in replies] == [True, True]


@pytest.mark.parametrize(
    ("fields", "code", "named"),
    [
        ({"actor": "nobody"}, "NotFound", "'calculators'"),
        ({"coordinates": {"n": 2}}, "InvalidArgument", "n=2"),
        ({"coordinates": {"gpus": 0}}, "InvalidArgument", "gpus"),
    ],
)
def test_a_call_that_reaches_no_actor_fails_with_a_status(call, fields, code, named):
    printed = call("describe", **fields)
    assert f"Code: {code}" in printed and named in printed


def test_meshes_of_one_name_are_told_apart_by_their_ids(call, procs):
    twins = [procs.slice(n=rank).spawn("twin", Calculator) for rank in range(2)]
    printed = call("describe", "twin")
    assert "Code: InvalidArgument" in printed
    for mesh_id in json.loads(printed[printed.index("[") :]):
        assert call("describe", str(mesh_id)) == [{"rank": 0, "value": "((), {})"}]
    twins[0].stop().get(WAIT)
    assert call("describe", "twin") == [{"rank": 0, "value": "((), {})"}]


def test_a_proc_refers_a_call_to_the_coordinator(grpcurl, agent_sockets):
    printed = grpcurl(agent_sockets[0], CALL, request={"actor": "calculators"}).stderr
    assert "Code: Unimplemented" in printed and "coordinator" in printed


def test_the_sockets_are_in_a_directory_that_only_its_owner_can_enter(job_dir):
    status = job_dir.lstat()
    assert (status.st_uid, stat.filemode(status.st_mode)) == (os.getuid(), "drwx------")


def test_no_process_of_the_job_has_a_socket_anywhere_else(job_dir):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    assert [each for process in processes for each in process.net_connections("inet")] == []
    bound = {each.laddr for process in processes[1:] for each in process.net_connections("unix")}
    assert {Path(path).parent for path in bound if path} == {job_dir}


def test_the_lane_is_on_unless_it_is_turned_off(job_dir):
    assert any(job_dir.glob("*.link")) == (os.getenv("MESH_TRANSPORT") != "grpc")


def test_actors_that_use_grpc_aio_themselves_stay_quiet(new_procs, capfd, tmp_path_factory):
    async def serve_and_call(path):
        server = grpc.aio.server()
        health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
        server.add_insecure_port(f"unix:{path}")
        await server.start()
        async with grpc.aio.insecure_channel(f"unix:{path}") as channel:
            check, request = (
                health_pb2_grpc.HealthStub(channel).Check,
                health_pb2.HealthCheckRequest,
            )
            for _ in range(20):
                answers = await asyncio.gather(*(check(request()) for _ in range(5)))
        await server.stop(None)
        return answers[-1].status

    def everything_shown():
        output.extend(capfd.readouterr())
        return "the end\n" in "".join(output) and "".join(output)

    proc, directory, output = new_procs(name="quiet"), tmp_path_factory.mktemp("aio"), []
    users = [proc.spawn("user", AsyncRunner) for _ in range(2)]
    bystander = proc.spawn("bystander", Runner)
    futures = [user.run.call_one(serve_and_call, directory / str(id(user))) for user in users]
    eventually(lambda: bystander.run.call_one(int).get(WAIT) or all(f.done() for f in futures))
    assert [future.get() for future in futures] == [health_pb2.HealthCheckResponse.SERVING] * 2
    for user in users:
        user.stop().get(WAIT)
    bystander.run.call_one(lambda: print("the end", file=sys.stderr)).get(WAIT)
    proc.stop().get(WAIT)
    assert eventually(everything_shown) == "[quiet 0] the end\n"
