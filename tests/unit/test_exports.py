"""`__all__` is the API, and all of it is documented."""

import ast
import functools
import inspect
import re
import subprocess
import sys

import pytest

import mesh_client
from mesh_client import job, rdma, spmd, tensor, testing
from support.manual import PAGES

REFERENCES = {
    mesh_client: "docs/reference/api.md",
    job: "docs/reference/api.md",
    spmd: "docs/reference/api.md",
    testing: "docs/reference/api.md",
    rdma: "docs/reference/buffers.md",
    tensor: "docs/reference/tensors.md",
}
each_export = pytest.mark.parametrize(
    ("module", "name"),
    [
        pytest.param(module, name, id=f"{module.__name__}.{name}")
        for module in REFERENCES
        for name in module.__all__
    ],
)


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


def test_the_manual_imports_only_public_names_of_public_modules():
    modules = {module.__name__: module for module in REFERENCES}
    blocks = [each for page in PAGES.values() for each in page.blocks if each.language == "python"]
    for node in (node for block in blocks for node in ast.walk(ast.parse(block.text))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("mesh_"):
            assert {alias.name for alias in node.names} <= set(modules[node.module].__all__)


@pytest.mark.parametrize("module", REFERENCES, ids=lambda module: module.__name__)
def test_all_lists_exactly_the_public_names(module):
    """A package exposes what it imports, and a plain module what it defines."""

    def is_exposed(value):
        if hasattr(module, "__path__"):
            return not inspect.ismodule(value)
        return callable(value) and inspect.getmodule(value) is module

    exposed = [name for name, value in public(module).items() if is_exposed(value)]
    assert sorted(module.__all__) == sorted(exposed)


@each_export
def test_a_name_and_its_members_have_docstrings(module, name):
    value = getattr(module, name)
    assert value.__doc__ and not value.__doc__.startswith(f"{name}("), "a dataclass makes that up"
    assert [key for key, member in members_of(value).items() if not member.__doc__] == []


@each_export
def test_a_name_and_its_members_are_in_the_reference(module, name):
    cited = [re.match(r"@?([\w.]*)", span)[1] for span in PAGES[REFERENCES[module]].spans]
    quoted = {part for dotted in cited for part in dotted.split(".")}
    assert {name, *members_of(getattr(module, name))} - quoted == set()


def test_the_reference_gives_the_real_parameters():
    text, wrong = PAGES["docs/reference/api.md"].path.read_text(), {}
    exports = {name: getattr(module, name) for module in REFERENCES for name in module.__all__}
    for section in re.split(r"^#+ ", text, flags=re.MULTILINE):
        owner = exports.get(section.partition("\n")[0].strip("`"))
        names = {**exports, **members_of(owner)}
        for name, shown in re.findall(r"^\| `(\w+)\(([^`]*)\)`", section, re.MULTILINE):
            if name in names and "..." not in shown:
                arguments = ast.parse(f"lambda {shown}: 0", mode="eval").body.args
                given = {node.arg for node in ast.walk(arguments) if isinstance(node, ast.arg)}
                real = inspect.signature(names[name]).parameters.keys() - {"self"}
                if given != real:
                    wrong[name] = given ^ real
    assert wrong == {}


def test_importing_starts_nothing_and_loads_neither_torch_nor_numpy():
    script = (
        "import sys, threading, psutil, mesh_client;"
        "print(threading.active_count(), psutil.Process().children(),"
        " {'torch', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1 [] set()\n"
