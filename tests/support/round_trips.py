"""Takes values through the codec, in this process or to another."""

import os
import pickle
import subprocess
import sys
import textwrap

import pytest

from mesh_server.transport.bulk.segments import trim
from mesh_server.transport.codec import INLINE_LIMIT, decode, encode, flatten

MB = 1 << 20


@pytest.fixture(autouse=True)
def empty_pool():
    yield
    trim(idle_seconds=0)


def receive(message):
    data, segment = message
    assert type(data) is bytes and len(data) <= INLINE_LIMIT
    return decode(data, segment and segment.map())


def trip(value):
    return receive(encode(value))


def wire_size(value):
    return sum(map(len, flatten(*encode(value))))


def run_python(script, stdin=b"", **environment):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    return subprocess.check_output(command, input=stdin, env=os.environ | environment).decode()


def describe_elsewhere(value, expression, prelude="", **environment):
    script = f"""
        import pickle, sys; {prelude}
        from mesh_server.transport.codec import load_flat
        value = load_flat(pickle.load(sys.stdin.buffer))
        print({expression})
    """
    return run_python(script, pickle.dumps(flatten(*encode(value))), **environment).strip()
