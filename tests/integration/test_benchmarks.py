"""The benchmarks run, and compare what they say that they do. No figure is judged here."""

import json
import re
import subprocess
import sys
from pathlib import Path

from support.network import require_namespaces

ROOT = Path(__file__).parents[2]


def python(*arguments):
    return subprocess.check_output([sys.executable, *arguments], cwd=ROOT, text=True)


def test_a_case_is_measured_beside_its_floor(tmp_path):
    require_namespaces()
    options = "--only round-trip --systems actormesh floor --rounds 1 --json"
    table = python("-m", "benchmarks", *options.split(), tmp_path / "figures.json")
    outcomes = json.loads((tmp_path / "figures.json").read_text())["outcomes"]["round-trip"]
    assert {system: list(map(type, rounds)) for system, rounds in outcomes.items()} == {
        "actormesh": [float],
        "floor": [float],
    }
    assert re.search(r"round trip \| [\d.]+ \w?s \| [\d.]+ \w?s \(socket\) \|", table), table


def test_a_ratio_is_against_the_best_way_of_the_better_peer_and_shows_a_loss():
    medians = {"actormesh": 4, "monarch": 9, "monarch-rdma": 5, "ray": 8, "ray-numpy": 2}
    rounds = {system: [100.0, median, 0.001] for system, median in medians.items()}
    outcomes = {"tensor-argument-read": rounds}
    table = python("-c", f"from benchmarks.report import table; print(table({outcomes}))")
    assert "| 5 s (`RDMABuffer`) | 2 s (NumPy) | 0.5x |" in table and "missed" in table


def test_the_scaling_benchmark_gives_two_times_and_their_ratio_for_each_case():
    options = "--procs 1 2 --megabytes 2 4 --rounds 1"
    table = python("-m", "benchmarks.scaling", *options.split())
    cases = re.findall(r"^\| (.+?) +\| [\d,]+ → [\d,]+ +\| [\d.]+x ", table, re.MULTILINE)
    assert len(set(cases)) == 10, table
