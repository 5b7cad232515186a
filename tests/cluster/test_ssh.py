"""`SSHJob`, through the real `ssh` and a real sshd on loopback."""

import json
import os
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

import mesh_client
from mesh_client.job import SSHJob, hosts_from_config, job_load
from support import WAIT, Runner, eventually, is_alive, values
from support.submitting import Terminal

AWKWARD = 'it\'s $(touch owned) `id`; "a\\b" %s é\nnext'
ENV = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


def sshd_command(directory):
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    if not (sshd and shutil.which("ssh")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs ssh and sshd")
    command = [sshd, "-i", "-f", directory / "sshd_config", "-E", directory / "sshd.log"]
    if os.geteuid() or os.path.isdir("/run/sshd"):
        return command
    prepare = 'mount -t tmpfs -o mode=755 none /run && mkdir -m 755 /run/sshd && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", prepare, "sh", *command]


def configure(directory, port):
    for key in ("host_key", "key", "stranger"):
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", directory / key], check=True
        )
    (directory / "known").write_text(f"farm {(directory / 'host_key.pub').read_text()}")
    (directory / "sshd_config").write_text(
        f"HostKey {directory}/host_key\nAuthorizedKeysFile {directory}/key.pub\n"
        f"StrictModes no\nAuthenticationMethods publickey\nSetEnv HOME={directory}\n"
    )
    (directory / "config").write_text(
        f"Host locked\nIdentityFile {directory}/stranger\n"
        f"Host north south\nIdentityFile {directory}/key\n"
        f"Host *\nHostName 127.0.0.1\nPort {port}\nHostKeyAlias farm\nBatchMode yes\n"
        f"UserKnownHostsFile {directory}/known\nIdentityAgent none\nRequestTTY force\n"
        "KexAlgorithms curve25519-sha256\n"
    )


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The home directory on the hosts `north` and `south`, which also holds ssh's `config`."""
    directory = tmp_path_factory.mktemp("home")
    command = sshd_command(directory)

    class Login(socketserver.BaseRequestHandler):
        def handle(self):
            subprocess.run(command, stdin=self.request, stdout=self.request, check=False)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Login) as server:
        configure(directory, server.server_address[1])
        serving = threading.Thread(target=server.serve_forever, args=[0.05])
        serving.start()
        yield directory
        server.shutdown()
        serving.join()


@pytest.fixture
def new_job(job, home, tmp_path, monkeypatch):
    def new_job(hosts, env=(), **options):
        arguments = ["-F", str(home / "config")]
        return SSHJob({"farm": hosts}, env={**ENV, **dict(env)}, ssh_args=arguments, **options)

    monkeypatch.chdir(tmp_path)
    yield new_job
    for path in tmp_path.glob(".mesh/*.json"):
        job_load(path).kill()
    eventually(lambda: not agents_in(home), 10)


def agents_in(home):
    everyone = psutil.process_iter(["cmdline", "cwd"])
    there = [each for each in everyone if Path(each.info["cwd"] or "/").is_relative_to(home)]
    return [each for each in there if "--detach" in (each.info["cmdline"] or [])]


def saved():
    (path,) = Path(".mesh").glob("*.json")
    return json.loads(path.read_text())


def test_hosts_are_reached_by_alias_and_kept_for_the_next_run(new_job, home, monkeypatch):
    (home / AWKWARD).mkdir()
    options = {"env": {"NOTE": AWKWARD}, "directory": f"~/{AWKWARD}"}
    runners = new_job(["north", "south"], **options).state().farm.spawn_procs().spawn("r", Runner)
    found = values(runners.run.call(lambda: (os.environ["NOTE"], os.getcwd())))
    assert found == [(AWKWARD, str(home / AWKWARD))] * 2
    agents = [psutil.Process(each["pid"]) for each in saved()["record"]["agents"]]
    for agent in agents:
        assert saved()["credentials"]["token"] not in str([agent.cmdline(), agent.environ()])
    mesh_client.shutdown_context().get(WAIT)

    again = new_job(["north", "south"], **options)
    with monkeypatch.context() as without_ssh:
        without_ssh.setenv("PATH", "")
        hosts = again.state().farm
    pids = values(hosts.spawn_procs().spawn("r", Runner).run.call(os.getpid))
    for agent, pid in zip(agents, pids, strict=True):
        assert agent in psutil.Process(pid).parents()
    again.kill()
    assert not any(is_alive(agent.pid) for agent in agents)
    assert os.listdir(".mesh") == [".gitignore"]


def test_a_lost_host_is_left_out_until_it_has_come_back(new_job, capsys, monkeypatch):
    new_job(["north", "south"]).apply()
    kept, lost = saved()["record"]["agents"]
    psutil.Process(lost["pid"]).kill()
    eventually(lambda: not is_alive(lost["pid"]))
    again = new_job(["north", "south"])
    with monkeypatch.context() as without_ssh:
        without_ssh.setenv("PATH", "")
        hosts = again.state().farm
    assert (len(hosts), hosts.healthy()) == (2, hosts.select([0]))
    assert "host 1 of 'farm' was not replaced" in capsys.readouterr().err
    assert again.state().farm.initialized.get(WAIT)
    assert saved()["record"]["agents"][0] == kept
    again.kill()


def test_an_agent_listens_on_the_bulk_port_that_was_chosen(new_job):
    with socket.socket() as holder:  # It keeps the port from others, and lets a server have it.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        assert new_job(["north"], bulk_port=port).state().farm.initialized.get(WAIT)
    agent = psutil.Process(saved()["record"]["agents"][0]["pid"])
    assert port in [each.laddr.port for each in agent.net_connections("tcp")]


def test_a_job_from_the_config_is_replaced_once_its_agent_has_ended(new_job, home, capsys):
    Path("mesh.toml").write_text(
        f'[hosts.farm]\nkind = "ssh"\nhosts = ["north"]\nssh_args = ["-F", "{home}/config"]\n'
        f"env.PYTHONPATH = '{ENV['PYTHONPATH']}'\n"
    )
    hosts = hosts_from_config("farm")
    assert hosts.initialized.get(WAIT)
    hosts.shutdown().get(WAIT)
    eventually(lambda: not agents_in(home))
    assert hosts_from_config("farm").initialized.get(WAIT)
    assert "hosts-farm.json has ended" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("hosts", "options", "match"),
    [
        (["locked", "north"], {}, r"on locked: .*Permission denied \(publickey\)"),
        (["north"], {"python": "/no/python"}, "on north: .*/no/python: .*(not found|No such)"),
        (["north"], {"directory": "nowhere"}, "on north: .*cd.*nowhere"),
    ],
)
def test_a_failure_is_told_in_its_own_words_and_leaves_nothing(new_job, hosts, options, match):
    with pytest.raises(RuntimeError, match=match):
        new_job(hosts, **options).state()
    assert os.listdir(".mesh") == [".gitignore"]


def test_a_port_that_is_taken_is_an_error(new_job):
    with socketserver.TCPServer(("127.0.0.1", 0), socketserver.BaseRequestHandler) as taken:
        port = taken.server_address[1]
        with pytest.raises(RuntimeError, match=f"127.0.0.1:{port}"):
            new_job(["north"], port=port).state()


def test_an_unsaved_job_ends_with_its_script(home, run):
    script = run(
        f"""
        from mesh_client.job import SSHJob

        job = SSHJob({{"farm": ["north"]}}, env={ENV!r}, ssh_args=["-F", sys.argv[1]])
        job.state(cached_path=None).farm.spawn_procs().get()
        say(os.path.exists(".mesh"), job.active)
        """,
        home / "config",
    )
    assert script.succeed() == ["False True"]
    assert agents_in(home) == []


@pytest.mark.parametrize(
    ("error", "match", "meshes"),
    [
        (TypeError, "map names to hosts", ["north"]),
        (TypeError, "hosts of 'farm' must be a list", {"farm": "north"}),
        (ValueError, "positive number of hosts", {"farm": []}),
        (ValueError, "'-V' is not a host", {"farm": ["-V"]}),
        (ValueError, "'gpu1,gpu2' is not one host", {"farm": ["gpu1,gpu2"]}),
        (ValueError, "'me@a,me@b' is not one host", {"farm": ["me@a,me@b"]}),
        (ValueError, "'gpu1:22' is not a host.*ssh://", {"farm": ["north", "gpu1:22"]}),
        (ValueError, "no port after a colon", {"farm": ["me@[::1]:22"]}),
    ],
)
def test_bad_hosts_are_refused(error, match, meshes):
    with pytest.raises(error, match=match):
        SSHJob(meshes)


def test_a_colon_may_stand_in_an_ipv6_address_or_a_uri():
    hosts = ["::1", "me@2001:db8::7", "fe80::1%eth0", "[::1]", "ssh://me@gpu1:2222"]
    assert SSHJob({"farm": hosts})._spec()["meshes"] == {"farm": hosts}


def test_the_last_host_is_a_spare_and_a_host_that_is_back_becomes_one(new_job):
    def agent():
        return psutil.Process().parent().ppid()

    farm = new_job(["north", "south"], spares=1, lease=3600)
    procs = farm.state().farm.spawn_procs(restart=mesh_client.Restart())
    runner, events = procs.spawn("runner", Runner).get(WAIT), procs.monitor().get(WAIT)
    north, south = saved()["record"]["agents"]
    assert saved()["spares"] == [south["address"]]
    psutil.Process(north["pid"]).kill()
    assert any(event.kind == "moved" for event in events)
    eventually(lambda: runner.run.call(agent).exception(WAIT) is None)
    assert values(runner.run.call(agent)) == [south["pid"]]
    eventually(lambda: saved()["record"]["agents"][0] != north)
    assert is_alive(saved()["record"]["agents"][0]["pid"])
    farm.kill()


def test_a_submitted_jobs_agents_exit_and_its_result_is_fetched_later(home, tmp_path):
    terminal = Terminal(tmp_path / "it's $(x)", os.environ | {"XDG_STATE_HOME": str(tmp_path)})
    table = {"hosts": ["north", "south"], "ssh_args": ["-F", str(home / "config")]}
    lines = [f"{key} = {json.dumps(value)}" for key, value in table.items()]
    lines += [f"env.{key} = {json.dumps(value)}" for key, value in ENV.items()]
    terminal.write({"mesh.toml": "\n".join(["[hosts.farm]", "kind = 'ssh'", *lines])})
    job = terminal.submit("--hosts", "farm", "train.py", "farm", AWKWARD)
    assert len(agents_in(terminal.project)) >= 2
    record = tmp_path / "actormesh" / "submitted" / job / "hosts.json"
    address = json.loads(original := record.read_text())["record"]["agents"][0]["address"]
    with socket.socket() as closed:  # As behind a firewall that lets only ssh through.
        closed.bind(("127.0.0.1", 0))
        record.write_text(original.replace(address, f"127.0.0.1:{closed.getsockname()[1]}"))
        assert "its agent runs on north" in terminal.mesh("status", "--job", job, status=1)
    record.write_text(original)
    assert json.loads(terminal.join(job, "HOME")) == [["synced", str(home)]] * 2
    eventually(lambda: not agents_in(terminal.project))
    [kept] = home.glob(".local/state/actormesh/submitted/*")
    assert sorted(each.name for each in kept.iterdir()) == ["output.log", "result.json"]
    terminal.mesh("wait", "--job", job, status=7)
    output = terminal.mesh("logs", "--job", job)
    assert output.startswith(f"arguments {json.dumps([AWKWARD])}\n") and "the last line\n" in output
    assert not kept.exists()
