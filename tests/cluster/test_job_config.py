"""`hosts_from_config` and mesh.toml."""

import os
import re

import pytest

from mesh_client import this_host
from mesh_client.job import SlurmJob, SSHJob, hosts_from_config
from mesh_client.job.config import read_job

SAMPLE = """\
[hosts.lab]
kind = "ssh"
hosts = ["north", "me@south"]
env = { CROP = "blé" }
lease = 5

[hosts.big]
kind = "slurm"
hosts = 2
partition = "gpu"
slurm_args = ["--account=farm"]
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "mesh.toml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_table_holds_a_jobs_arguments(file, encoding, newline):
    file.write_text(SAMPLE, encoding, newline=newline)
    lab = SSHJob({"lab": ["north", "me@south"]}, env={"CROP": "blé"}, lease=5)
    big = SlurmJob({"big": 2}, partition="gpu", slurm_args=["--account=farm"])
    assert read_job("lab", file)._spec() == lab._spec()
    assert read_job("big", file)._spec() == big._spec()


@pytest.mark.parametrize("kind", ["SLURM", "Slurm", " slurm "])
def test_a_kind_may_be_typed_in_any_case(file, kind):
    file.write_text(f'[hosts.big]\nkind = "{kind}"\nhosts = 2\n')
    assert type(read_job("big", file)) is SlurmJob


def test_the_file_is_found_above_the_working_directory(job, file, monkeypatch):
    file.write_text('[hosts.farm]\nkind = "local"\n')
    os.mkdir("src")
    monkeypatch.chdir("src")
    assert hosts_from_config("farm") == this_host()


def test_simulated_hosts_get_their_variables_and_end_with_the_script(run, file):
    file.write_text('[hosts.farm]\nkind = "process"\nhosts = 2\nenv.CROP = "rye"\n')
    script = run(
        """
        from mesh_client.job import hosts_from_config

        runners = hosts_from_config("farm", sys.argv[1]).spawn_procs().spawn("runners", Runner)
        say(*runners.run.call(os.getenv, "CROP").get().values())
        """,
        file,
    )
    assert script.succeed() == ["rye rye"]


def test_a_missing_file_is_an_error(file):
    with pytest.raises(FileNotFoundError, match=r"no mesh\.toml in"):
        hosts_from_config("farm")


def test_another_encoding_is_an_error(file):
    file.write_text(SAMPLE, "utf-16")
    with pytest.raises(ValueError, match=r"mesh\.toml: TOML must be saved as UTF-8"):
        hosts_from_config("lab")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[host.farm]", "host: no such key"),
        ("hosts = 2", "hosts: must hold tables"),
        ('rdma = true\n[hosts.farm]\nkind = "local"', 'rdma: must be "nixl" or "off", not True'),
        ('[hosts.farm]\nrdma = "nixl"', "hosts.farm.rdma: is for all hosts"),
        ("[hosts.farms]", "hosts.farm: no such table; did you mean 'farms'?"),
        ("hosts.farm = 2", "hosts.farm: must be a table, not 2"),
        ("[hosts.farm]\nkind = ssh", "Invalid value (at line 2, column 8)"),
    ],
)
def test_a_mistake_in_the_layout_is_reported_with_its_place(file, text, complaint):
    file.write_text(text)
    with pytest.raises(ValueError, match=re.escape(f"{file}: {complaint}")):
        hosts_from_config("farm")


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ("hosts = 2", "kind: is missing"),
        ("kind = 'slurn'", "kind: 'slurn' is no kind of job; did you mean 'slurm'?"),
        ("kind = 'local'; hosts = 2", "hosts: no such key"),
        ("kind = 'process'", "hosts: is missing; it must be a whole number"),
        ("kind = 'process'; hosts = true", "hosts: must be a whole number, not True"),
        ("kind = 'process'; hosts = 0; lease = 3", "hosts: 'farm' needs a positive number"),
        ("kind = 'process'; hosts = 1; env.A = 1", "env: must be a table in which each value is"),
        ("kind = 'process'; hosts = 1; lease = -1; env = {}", "lease: lease must be a positive"),
        ("kind = 'ssh'; hosts = 'a'", "hosts: must be a list in which each item is a string"),
        ("kind = 'ssh'; hosts = ['a']; lease = 1; port = 70000", "port: port must be"),
        ("kind = 'kubernetes'; hosts = 1", "image: is missing; it must be a string"),
        ("kind = 'kubernetes'; hosts = 1; image = ''; port = 1", "image: image must be"),
        ("kind = 'slurm'; hosts = 1; time-limit = 5", "time-limit: no such key; did you mean"),
    ],
)
def test_a_mistake_in_a_table_is_reported_with_its_key(file, keys, complaint):
    file.write_text("\n".join(["[hosts.farm]", *keys.split("; ")]))
    with pytest.raises(ValueError, match=re.escape(f"{file}: hosts.farm.{complaint}")):
        hosts_from_config("farm")
    assert os.listdir() == ["mesh.toml"]
