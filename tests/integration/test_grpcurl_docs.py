"""The commands of docs/reference/grpcurl.md, run as they are written against a real job."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support import WAIT

PAGE = (Path(__file__).parents[2] / "docs/reference/grpcurl.md").read_text()
BLOCKS = dict(re.findall(r"^## ([^\n]+)\n.*?```sh\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))

EXPECTED = {
    "Connecting": ["mesh_api.v1.Debugger", "rpc GetStacks"],
    "Jobs, status and stacks": ['"procs": 2', '"memory', '"groups"', "CONDITION_IDLE"],
    "Events": ["EVENT_KIND_READY"],
    "Calls": ['"value": 0.5'],
    "Logs": ["hello from 0"],
    "The debugger": ["Trainer.step", '"output": "-7', '"resumed": 2'],
    "Stopping": ['"name": "trainers"'],
}

JOB = """
class Trainer(Actor):
    def __init__(self):
        say("hello from", current_rank().rank)

    @endpoint
    def step(self, lr):
        if lr < 0:
            breakpoint()
        return 2 * lr

trainers = this_host().spawn_procs({"gpus": 2}).spawn("trainers", Trainer).get()
input("ready")
say("resumed with", trainers.step.call(-7).get().values())
hang()
"""


def test_every_block_of_the_page_is_checked():
    assert list(BLOCKS) == list(EXPECTED)
    assert PAGE.count("```sh") == len(BLOCKS)


def test_the_commands_do_what_the_page_says(run):
    if shutil.which("grpcurl") is None:
        (pytest.fail if os.getenv("CI") == "true" else pytest.skip)("grpcurl is not on PATH")
    script = run(JOB)
    for words in ("ready", "hello from 0"):
        script.expect(words)
    (job_dir,) = run._sockets.glob("actormesh-*")
    env = {**os.environ, "MESH_RUNTIME_DIR": str(job_dir.parent), "JOB": job_dir.name.split("-")[1]}
    target = BLOCKS["Connecting"].splitlines()[0]
    for title, block in BLOCKS.items():
        if title == "The debugger":
            script.enter()
        elif title == "Stopping":
            script.expect("resumed with [-14, -14]")
        command = ["bash", "-euc", f"{target}\n{block}"]
        ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=WAIT)
        assert (ended.returncode, ended.stderr) == (0, ""), title
        assert [text for text in EXPECTED[title] if text not in ended.stdout] == [], ended.stdout
    assert script.wait() == 1
    assert "ended the job" in script.stderr
