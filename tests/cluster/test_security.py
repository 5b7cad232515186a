"""Who a host agent lets in, and what it does with bad input."""

import contextlib
import dataclasses
import json
import threading

import grpc
import psutil
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from mesh_api.v1.common_pb2 import Receipt
from mesh_api.v1.endpoints_pb2 import Batch, DeliverRequest, DeliverResponse, Frame
from mesh_api.v1.host_pb2 import JoinRequest, LeaveRequest
from mesh_api.v1.host_pb2_grpc import HostStub
from mesh_server.model.address import Address
from mesh_server.model.limits import MAX_FRAME, MAX_RPC_MESSAGE, PROTOCOL_VERSION, PYTHON_VERSION
from mesh_server.transport.grpc.certificates import new_credentials
from mesh_server.transport.grpc.credentials import FILE_NAME, SERVER_NAME, Credentials
from support import WAIT
from support.network import MESH, Launcher, Namespace, address_of, require_namespaces

CREDENTIALS = new_credentials()
TOKEN = [("authorization", f"Bearer {CREDENTIALS.token}")]
ANSWER = "say(attach().spawn_procs().spawn('r', Runner).run.call_one(str, 'served').get())"
REFUSAL = """
try:
    attach(timeout=2).initialized.get()
except Exception as error:
    say(repr(str(error)))
"""


@pytest.fixture(scope="module")
def launcher(tmp_path_factory):
    with contextlib.closing(Launcher(tmp_path_factory.mktemp("security"))) as launcher:
        yield launcher


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return CREDENTIALS.save(tmp_path_factory.mktemp("credentials")).parent


@pytest.fixture(scope="module")
def agent(launcher, directory):
    return launcher.agent("127.0.0.1:0", "--credentials", directory)


@pytest.fixture
def channel(agent):
    options = [("grpc.ssl_target_name_override", SERVER_NAME), ("grpc.enable_http_proxy", 0)]
    trusted = grpc.ssl_channel_credentials(CREDENTIALS.authority.encode())
    with grpc.secure_channel(address_of(agent), trusted, options) as channel:
        yield channel


@pytest.fixture
def namespace():
    require_namespaces()
    with contextlib.closing(Namespace()) as namespace:
        yield namespace


class ShowingToken(grpc.StreamStreamClientInterceptor):
    def intercept_stream_stream(self, continuation, details, requests):
        return continuation(details._replace(metadata=TOKEN), requests)


def join(channel, **changes):
    facts = {"protocol": PROTOCOL_VERSION, "python": PYTHON_VERSION, "lease_seconds": WAIT}
    request = JoinRequest(**{"job": "test", "host": 1, **facts, **changes})
    return HostStub(channel).Join(request, metadata=TOKEN, timeout=WAIT)


def test_every_method_but_health_needs_the_token(channel):
    database = ProtoReflectionDescriptorDatabase(grpc.intercept_channel(channel, ShowingToken()))
    pool = DescriptorPool(database)
    services = [pool.FindServiceByName(name) for name in database.get_services()]
    methods = {f"/{each.full_name}/{method.name}" for each in services for method in each.methods}
    guarded = {method for method in methods if not method.startswith("/grpc.health.v1.Health/")}
    assert {"/mesh_api.v1.Host/Join", "/mesh_api.v1.Endpoints/Deliver"} < guarded

    right = TOKEN[0][1]
    wrong = ["", "Bearer ", right[:-1], f"{right}x", right.swapcase(), CREDENTIALS.token]
    for method in guarded:
        for metadata in [[], *([("authorization", each)] for each in wrong)]:
            call = channel.stream_stream(method)(iter([b""]), metadata=metadata, timeout=WAIT)
            assert call.code() is grpc.StatusCode.UNAUTHENTICATED, method
    health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING


@pytest.mark.parametrize(
    ("held", "cause"),
    [
        (dataclasses.replace(CREDENTIALS, token="another" * 4), "token is missing or wrong"),
        (dataclasses.replace(new_credentials(), token=CREDENTIALS.token), "other credentials"),
        (None, "if it has credentials, pass them as ca"),
    ],
    ids=["token", "authority", "plaintext"],
)
def test_a_controller_is_told_why_it_was_refused(launcher, agent, tmp_path, held, cause):
    script = launcher.script(REFUSAL, held and held.save(tmp_path).parent, [address_of(agent)])
    assert script.wait() == 0
    assert cause in script.stdout and address_of(agent) in script.stdout
    said = script.stdout + script.stderr + agent.stdout + agent.stderr
    assert CREDENTIALS.token not in said and "another" * 4 not in said


def test_the_token_is_in_no_command_line_environment_or_output(launcher, agent, directory):
    source = """
        hosts = attach()
        runner = hosts.spawn_procs().spawn("runner", Runner)
        pause(hosts, runner, runner.run.call_one(str, "ready").get())
        runner.run.call_one(os._exit, 1).get()
    """
    script = launcher.script(source, directory, [address_of(agent)])
    script.expect("ready")
    seen = [repr(CREDENTIALS)]
    for root in (agent, script):
        family = [psutil.Process(root.process.pid), *root.children(recursive=True)]
        assert len(family) > 1
        seen += [str((each.cmdline(), each.environ())) for each in family]
    script.enter()
    assert script.wait() == 1 and "SupervisionError" in script.stderr
    seen += [script.stdout, script.stderr, agent.stdout, agent.stderr]
    assert not [text for text in seen if CREDENTIALS.token in text]


def numbered(number=1, **batch):
    return DeliverRequest(batch=Batch(**batch), receipt=Receipt(number=number)).SerializeToString()


MALFORMED = {
    "not a message": lambda: b"\xff" * 9,
    "not a frame": lambda: numbered(frames=[b"\xff" * 9]),
    "oversized frame": lambda: numbered(
        frames=[Frame(payload=bytes(MAX_FRAME)).SerializeToString()]
    ),
    "oversized segment": lambda: numbered(frames=[Frame(segment_size=2**60).SerializeToString()]),
    "oversized message": lambda: bytes(MAX_RPC_MESSAGE + 1),
    "shapeless ranks": lambda: numbered(
        frames=[Frame(proc_mesh=1, ranks={"sizes": [0]}).SerializeToString()]
    ),
    "endless ranks": lambda: numbered(
        frames=[Frame(proc_mesh=1, ranks={"sizes": [2**63], "strides": [1]}).SerializeToString()]
    ),
    "stray chunk": lambda: numbered(chunk=b"stray"),
    "out of turn": lambda: numbered(7),
}


@contextlib.contextmanager
def link(channel, dialler, message):
    """A link to the job that `join` made. This end writes one message and keeps it open."""
    done = threading.Event()

    def requests():
        yield message
        done.wait(WAIT)

    facts = [*TOKEN, ("mesh-job", "test"), ("mesh-host", "1"), ("mesh-from", str(dialler))]
    deliver = channel.stream_stream(
        "/mesh_api.v1.Endpoints/Deliver", None, DeliverResponse.FromString
    )
    call = deliver(requests(), metadata=facts, timeout=WAIT)
    try:
        yield call
    finally:
        done.set()
        call.cancel()


def test_malformed_and_oversized_frames_end_only_their_own_link(
    launcher, agent, directory, channel
):
    source = """
        runner = attach().spawn_procs().spawn("runner", Runner)
        pause(runner.run.call_one(str, "ready").get())
        say(runner.run.call_one(str, "served").get(), failures.empty())
    """
    bystander = launcher.script(source, directory, [address_of(agent)])
    bystander.expect("ready")
    join(channel)
    with link(channel, 2, numbered()) as sound:
        for dialler, (name, make) in enumerate(MALFORMED.items(), 3):
            with link(channel, dialler, make()) as call:
                with contextlib.suppress(grpc.RpcError):
                    list(call)
                assert call.code() is not grpc.StatusCode.DEADLINE_EXCEEDED, name
        assert any(response.receipt.received == 1 for response in sound)
        assert sound.is_active()
    HostStub(channel).Leave(LeaveRequest(job="test", host=1), metadata=TOKEN, timeout=WAIT)
    bystander.enter()
    assert bystander.succeed() == ["ready", "served True"]
    assert "Traceback" not in agent.stderr


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"protocol": 99}, f"protocol {PROTOCOL_VERSION} and the controller 99"),
        ({"python": "3.2"}, f"Python {PYTHON_VERSION} and the controller 3.2"),
        ({"job": "../up"}, "letters and digits"),
        ({"lease_seconds": float("nan")}, "a lease"),
    ],
)
def test_a_job_that_does_not_fit_is_refused(channel, changes, words):
    with pytest.raises(grpc.RpcError) as refusal:
        join(channel, **changes)
    assert words in refusal.value.details()


def test_a_port_in_use_is_an_error(launcher, agent, directory):
    second = launcher.agent(address_of(agent), "--credentials", directory)
    assert second.wait() == 1
    assert f"cannot listen on {address_of(agent)}: the port is in use" in second.stderr


@pytest.mark.parametrize("address", ["0.0.0.0:7777", "[::]:7777"])
def test_listening_beyond_loopback_needs_credentials(launcher, namespace, address):
    agent = launcher.agent(address, inside=namespace)
    assert agent.wait() == 1
    assert all(word in agent.stderr for word in (address, "mesh credentials", "--insecure"))


def test_an_insecure_agent_warns_and_serves_anyone(launcher, namespace):
    loop = "mesh_client.run_worker_loop_forever(address='tcp://*:2', ca='trust_all_connections')"
    function = launcher.script(loop, None, [], namespace)
    command = launcher.agent("0.0.0.0:1", "--insecure", inside=namespace)
    source = "attach().initialized.get(); say('served')"
    addresses = ["127.0.0.1:1", "127.0.0.1:2"]
    script = launcher.script(source, "trust_all_connections", addresses, namespace)
    assert script.succeed() == ["served"]
    for agent in (function, command):
        assert "warning: anyone who can reach" in agent.stderr


def test_without_credentials_an_agent_serves_only_its_own_user(launcher, namespace):
    address = address_of(launcher.agent("127.0.0.1:0", inside=namespace))
    source = """
        import grpc
        from mesh_api.v1 import endpoints_pb2, host_pb2, logs_pb2

        channel = grpc.insecure_channel(sys.argv[2], [("grpc.enable_http_proxy", 0)])
        os.seteuid(65534)
        for module, name in (host_pb2, "Host"), (endpoints_pb2, "Endpoints"), (logs_pb2, "Logs"):
            service = module.DESCRIPTOR.services_by_name[name]
            for method in service.methods:
                call = channel.stream_stream(f"/{service.full_name}/{method.name}")(iter([b""]))
                say(call.code().name, call.details())
    """
    stranger = launcher.script(source, None, [address], namespace)
    (refusal,) = set(stranger.succeed())
    assert refusal.startswith("UNAUTHENTICATED") and "only the user who started it" in refusal
    assert launcher.script(ANSWER, None, [address], namespace).succeed() == ["served"]


def test_an_agent_is_reached_over_ipv6(launcher, namespace):
    address = address_of(launcher.agent("tcp://[::1]:0", inside=namespace))
    assert address.startswith("[::1]:")
    assert launcher.script(ANSWER, None, [f"tcp://{address}"], namespace).succeed() == ["served"]


def test_new_credentials_are_private_and_never_overwritten(launcher, tmp_path):
    first = launcher.start([*MESH, "credentials", tmp_path / "new"])
    assert first.wait() == 0
    made = Credentials.load(tmp_path / "new")
    assert made.token not in first.stdout + first.stderr
    assert (tmp_path / "new" / FILE_NAME).stat().st_mode & 0o077 == 0
    second = launcher.start([*MESH, "credentials", tmp_path / "new"])
    assert second.wait() == 1 and "exists already" in second.stderr
    assert Credentials.load(tmp_path / "new") == made


def changed(**changes):
    return json.dumps({**json.loads(CREDENTIALS.to_json()), **changes}).encode()


DAMAGED = {
    "empty": (b"", "line 1"),
    "cut short": (changed()[:200], "Unterminated"),
    "binary": (b"\x80" * 9, "decode"),
    "nested": (b"[" * 100_000, "recursion"),
    "a list": (b"[]", "format is None"),
    "newer": (changed(version=2), "format is 2, and this release reads 1"),
    "no key": (changed(key=None), "'key' is missing"),
    "two lines": (changed(token=f"{CREDENTIALS.token}\n"), "'token' must be"),
    "authority": (changed(authority=CREDENTIALS.authority[:99]), "'authority' is not"),
    "certificate": (changed(certificate="text"), "'certificate' is not"),
}


@pytest.mark.parametrize(("content", "cause"), DAMAGED.values(), ids=DAMAGED)
def test_a_damaged_file_is_named_and_not_quoted(tmp_path, content, cause):
    (tmp_path / FILE_NAME).write_bytes(content)
    with pytest.raises(ValueError, match=cause) as error:
        Credentials.load(tmp_path)
    assert str(tmp_path / FILE_NAME) in str(error.value)
    assert CREDENTIALS.token not in str(error.value)


def test_a_missing_file_says_how_to_make_one(tmp_path):
    with pytest.raises(ValueError, match="does not exist; `mesh credentials DIR`"):
        Credentials.load(tmp_path)


def test_an_agent_with_a_damaged_key_does_not_start(launcher, tmp_path):
    dataclasses.replace(CREDENTIALS, key=CREDENTIALS.key[:99]).save(tmp_path)
    agent = launcher.agent("127.0.0.1:0", "--credentials", tmp_path)
    assert agent.wait() == 1 and "the key in the credentials is damaged" in agent.stderr


def test_bom_and_crlf_read_as_a_clean_file(tmp_path):
    (tmp_path / FILE_NAME).write_text(CREDENTIALS.to_json(), encoding="utf-8-sig", newline="\r\n")
    assert Credentials.load(tmp_path) == CREDENTIALS


HOSTS = st.ip_addresses().map(str) | st.from_regex(r"[a-z0-9][a-z0-9.-]{0,30}", fullmatch=True)


@settings(deadline=None)
@given(HOSTS, st.integers(0, 65535), st.sampled_from(["", "tcp://"]))
def test_every_form_of_address_is_read(host, port, scheme):
    text = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    assert Address.parse(scheme + text) == Address(host, port)
    assert str(Address(host, port)) == text


@settings(deadline=None)
@given(st.text() | st.from_regex(r"[\[\]:*%/a1. ]{0,8}:[0-9]{0,6}", fullmatch=True))
def test_any_text_is_an_address_or_is_quoted_in_the_error(text):
    try:
        address = Address.parse(text)
    except ValueError as error:
        assert repr(text) in str(error)
    else:
        assert Address.parse(str(address)) == address


@pytest.mark.parametrize("text", ["node", ":1", "node:65536", "::1:7", "[node]:1", "unix://a:1"])
def test_what_is_not_an_address_is_refused(text):
    with pytest.raises(ValueError, match="is not an address"):
        Address.parse(text)
