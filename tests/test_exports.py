"""`__all__` is the API, and all of it is documented."""

import functools
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import mesh_client
from mesh_client import spmd

REFERENCE = Path(__file__).parents[1] / "docs" / "api.md"
EXPORTS = {name: getattr(module, name) for module in (mesh_client, spmd) for name in module.__all__}


def public(namespace):
    return {name: value for name, value in vars(namespace).items() if not name.startswith("_")}


def members_of(value):
    """The public methods and properties that a class has from this project's code."""
    bases = value.__mro__ if inspect.isclass(value) else ()
    kinds = (property, staticmethod, classmethod, functools.cached_property)
    return {
        name: getattr(value, name)
        for base in bases
        if base.__module__.startswith("mesh_")
        for name, member in public(base).items()
        if inspect.isfunction(member) or isinstance(member, kinds)
    }


def test_all_lists_exactly_the_public_names():
    exposed = [name for name, value in public(mesh_client).items() if not inspect.ismodule(value)]
    assert sorted(mesh_client.__all__) == sorted(exposed)
    defined = [name for name, value in public(spmd).items() if inspect.getmodule(value) is spmd]
    assert sorted(spmd.__all__) == sorted(defined)


@pytest.mark.parametrize("name", EXPORTS)
def test_a_name_and_its_members_have_docstrings(name):
    written = EXPORTS[name].__doc__
    assert written and not written.startswith(f"{name}("), "a dataclass makes that one up"
    assert [key for key, member in members_of(EXPORTS[name]).items() if not member.__doc__] == []


@pytest.mark.parametrize("name", EXPORTS)
def test_a_name_and_its_members_are_in_the_reference(name):
    cited = re.findall(r"`@?([\w.]+)[`(]", REFERENCE.read_text())
    quoted = {part for dotted in cited for part in dotted.split(".")}
    assert {name, *members_of(EXPORTS[name])} - quoted == set()


def test_importing_starts_nothing_and_loads_neither_torch_nor_numpy():
    script = (
        "import sys, threading, psutil, mesh_client;"
        "print(threading.active_count(), psutil.Process().children(),"
        " {'torch', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1 [] set()\n"
