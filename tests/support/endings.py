"""Scripts that save to a file as they end, for the tests of stops."""

import textwrap

import pytest

PRELUDE = """
import asyncio, time
from mesh_client import concurrent_endpoint

def save(name, seconds=0):
    time.sleep(seconds)
    with open("saved", "a") as file:
        print(name, file=file)

def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)

def spawn(cls=Runner, name="crew", count=1, **options):
    return this_host().spawn_procs({"gpus": count}, **options).spawn(name, cls)

class Keeper(Runner):
    def __cleanup__(self, error):
        save("cleanup")
"""


@pytest.fixture
def start(run):
    return lambda source, **env: run(PRELUDE + textwrap.dedent(source), env=env)


def saved(script):
    path = script.directory / "saved"
    return sorted(path.read_text().split()) if path.exists() else []
