"""What `mesh run` makes of torchrun's command line."""

import argparse
import shlex
import signal

import pytest

from mesh_client.cli.launch import flags, settings
from mesh_client.cli.launch.output import Streams


def read(line, has_hosts=False, **env):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    flags.add_to(parser)
    given = flags.read(parser.parse_args(shlex.split(line)), env)
    return settings.read(given, ["train.py", "--lr"], env, has_hosts=has_hosts)


def test_every_flag_and_variable_of_the_installed_torchrun_is_known():
    theirs = pytest.importorskip("torch.distributed.run").get_args_parser()
    ours = argparse.ArgumentParser()
    flags.add_to(ours)
    for action in (each for each in theirs._actions if each.option_strings and each.dest != "help"):
        for name in action.option_strings:
            options = ours.parse_args([name] if action.nargs == 0 else [name, "1"])
            assert list(flags.read(options, {})) == [action.dest.replace("_", "-")]
        from_variable = flags.read(ours.parse_args([]), {f"PET_{action.dest.upper()}": "1"})
        assert bool(from_variable) == (type(action).__name__ in ("env", "check_env"))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--standalone --nnodes=1 --nproc_per_node=8", {"ranks_per_host": 8, "most_hosts": 1}),
        ("--nnode 1:4 --nproc GPU", {"ranks_per_host": "gpu", "most_hosts": 4}),
        ("--master_addr [::1] --master_port 1234", {"master_addr": "::1", "master_port": 1234}),
        ("--standalone --master-port 1234", {"master_port": None}),
        ("--rdzv-endpoint node1:99 --node-rank 0", {"master_addr": "node1", "master_port": 99}),
        ("--rdzv_backend c10d --rdzv_endpoint=localhost:0", {"master_addr": None}),
        ("--rdzv-id 7 --role rank", {"run_id": "7", "role": "rank"}),
        ("--logs-specs default --event-log-handler null --max_restarts 3", {"max_restarts": 3}),
        ("--shutdown-timeout 0 --monitor-interval 5", {"shutdown_seconds": 0}),
    ],
)
def test_a_flag_is_honoured(line, expected):
    assert expected.items() <= vars(read(line)).items()


def test_signals_and_streams_are_read_as_torchrun_writes_them():
    chosen = read("--signals-to-handle 'SIGTERM, usr1' -r 0:1,2:3 -t 2 --local_ranks_filter 0,1")
    assert {signal.SIGUSR1, signal.SIGINT} <= chosen.ending_signals
    assert signal.SIGUSR2 not in chosen.ending_signals
    assert (chosen.output.redirected, chosen.output.teed) == (Streams(0, {0: 1, 2: 3}), Streams(2))
    assert chosen.output.shown == {0, 1}


def test_the_command_line_overrides_the_variables():
    env = {"PET_NPROC_PER_NODE": "4", "PET_MAX_RESTARTS": "2", "PET_NO_PYTHON": "0", "PET_TEE": ""}
    chosen = read("--max-restarts 5", **env, TORCH_ELASTIC_SHUTDOWN_TIMEOUT="9")
    assert (chosen.ranks_per_host, chosen.max_restarts, chosen.shutdown_seconds) == (4, 5, 9)
    assert chosen.program.kind == "script"


@pytest.mark.parametrize(
    ("line", "env", "words"),
    [
        ("--nnodes 2", {}, "--nnodes=2: .* run it once, with --hosts NAME"),
        ("--nnodes 1:4 --rdzv-endpoint node1", {}, "with --hosts NAME"),
        ("", {"PET_NODE_RANK": "1"}, "PET_NODE_RANK=1: .* with --hosts NAME"),
        ("", {"PET_STANDALONE": "yes"}, "PET_STANDALONE=yes must be 0 or 1"),
        ("--numa-binding node", {}, "is not supported; .* numactl"),
        ("--duplicate_stdout_filters loss", {}, "is not supported; use --tee"),
        ("--nnodes 3:2", {}, "MIN:MAX"),
        ("--nproc-per-node xpu", {}, "auto, cpu, gpu or at least 1, not xpu"),
        ("--max-restarts=-1", {}, "--max-restarts=-1: '-1' is not a whole number"),
        ("--master-port 70000", {}, "at most 65535"),
        ("--tee 4", {}, "--tee=4: it must be 1"),
        ("--signals-to-handle SIGKILL", {}, "SIGKILL is no signal that a program can handle"),
        ("-m --no-python", {}, "leave one out"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_advice(line, env, words):
    with pytest.raises(ValueError, match=words):
        read(line, **env)


def test_the_smallest_host_decides_the_number_of_ranks():
    assert settings.count_ranks("auto", [64, 32], [8, 4]) == 4
    assert settings.count_ranks("auto", [64, 32], [0, 0]) == 32
    assert settings.count_ranks("cpu", [64, 32], [8, 8]) == 32
    with pytest.raises(ValueError, match="there is no GPU"):
        settings.count_ranks("gpu", [4], [0])
    with pytest.raises(ValueError, match="1 of the 2 hosts have no GPU"):
        settings.count_ranks("auto", [4, 4], [8, 0])
