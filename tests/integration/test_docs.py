"""The manual says what the product does. manual.py describes how a page shows its code."""

import argparse
import ast
import doctest
import inspect
import re
import runpy
import sys
import tomllib
from pathlib import Path

import pytest

from mesh_client.cli.main import main as mesh
from mesh_client.job.config import read_job
from mesh_client.job.host_agent_process import HostAgentProcess, end_all
from support.manual import PAGES, ROOT, Page

# The pages' stand-ins for machines, and for the credentials that those share.
NODE, CREDENTIALS = re.compile(r"node\d:7777"), "creds"
CHECKED_LANGUAGES = ("python", "sh", "toml", "output")
OPTION = re.compile(r"(?<![\w-])--?[a-z][\w-]*")


def pages(condition=lambda page: True):
    chosen = {name: page for name, page in PAGES.items() if condition(page)}
    return pytest.mark.parametrize("page", chosen.values(), ids=chosen)


def having(condition):
    return pages(lambda page: any(map(condition, page.blocks)))


@pytest.fixture
def perform(run, tmp_path):
    """Run a page in an empty directory, with a host agent for each machine that it names."""
    home = tmp_path / "home"
    home.mkdir()
    env = {"HOME": str(home), "XDG_CACHE_HOME": str(home), "WORKSPACE_DIR": str(home / "synced")}
    agents = {}

    def perform(page):
        if nodes := set(NODE.findall(page.script)):
            mesh(["credentials", str(home / CREDENTIALS)])
            agents.update({node: HostAgentProcess(str(home / CREDENTIALS), env) for node in nodes})
        for agent in agents.values():
            agent.wait_until_listening()
        (home / "page.py").write_text(NODE.sub(lambda node: agents[node[0]].address, page.script))
        # The script gets an interpreter of its own, without the names that `run` defines.
        command = [sys.executable, "-u", "-W", "error", "page.py"]
        script = run(f"os.chdir({str(home)!r}); os.execv(sys.executable, {command})", env=env)
        assert script.wait() == 0, script.stderr
        assert "Traceback" not in script.stderr
        flags, checker = doctest.ELLIPSIS, doctest.OutputChecker()
        assert checker.check_output(page.output, script.stdout, flags), checker.output_difference(
            doctest.Example("", page.output), script.stdout, flags
        )

    yield perform
    end_all(list(agents.values()))


@having(lambda block: block.runs)
def test_a_page_runs_and_prints_what_it_shows(page, perform):
    perform(page)


def test_a_page_that_shows_other_output_fails(perform, tmp_path):
    (tmp_path / "page.md").write_text("```python\nprint(1 + 1)  # 3\n```\n")
    with pytest.raises(AssertionError, match=r"Expected:\s+3\s+Got:\s+2"):
        perform(Page(tmp_path / "page.md"))


def opens_with_a_program(page):
    """Whether a paragraph, and then Python that the tests run, come before the first section."""
    has_python = any(block.language == "python" for block in page.opening)
    return has_python and any(block.runs for block in page.opening)


@pages(lambda page: page.path.parent.name == "guides")
def test_a_guide_opens_with_its_job_and_a_program_that_runs(page):
    assert opens_with_a_program(page)


@pytest.mark.parametrize(
    "text",
    [
        "# Title\n```python\npass\n```\n",
        "# Title\nThe job.\n## Section\n```python\npass\n```\n",
        "# Title\nThe job.\n\n<!-- not run: needs Slurm -->\n```python\npass\n```\n",
        "# Title\nThe job.\n\n<!-- run -->\n```sh\ntrue\n```\n",
    ],
    ids=["no job", "late program", "not run", "no python"],
)
def test_another_opening_is_rejected(text, tmp_path):
    (tmp_path / "page.md").write_text(text)
    assert not opens_with_a_program(Page(tmp_path / "page.md"))


def resolve(node, names):
    """What a name or a dotted name stands for, if it starts with an import."""
    if isinstance(node, ast.Attribute):
        parent = resolve(node.value, names)
        return parent and getattr(parent, node.attr)
    return names.get(node.id) if isinstance(node, ast.Name) else None


def check_without_running(source):
    """Run only its imports, and bind the arguments of each call of something imported."""
    nodes, names = list(ast.walk(ast.parse(source))), {}
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    exec(compile(ast.Module(imports, []), "page", "exec"), names)
    for call in nodes:
        function = isinstance(call, ast.Call) and resolve(call.func, names)
        if getattr(function, "__module__", "").startswith("mesh_"):
            inspect.signature(function).bind(*call.args, **{each.arg: 0 for each in call.keywords})


def test_python_that_is_not_run_is_rare_and_fits_the_api():
    blocks = [each for page in PAGES.values() for each in page.blocks if each.marker == "not run"]
    assert len(blocks) <= 5
    for block in blocks:
        if block.language == "python":
            check_without_running(block.text)


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("from mesh_client import Agent", ImportError),
        ("import mesh_client; mesh_client.spawn()", AttributeError),
        ("from mesh_client.job import SlurmJob; SlurmJob({}, queue='a').state()", TypeError),
    ],
)
def test_a_mistake_is_found_without_running(source, error):
    with pytest.raises(error):
        check_without_running(source)


@pages()
def test_no_code_escapes_under_another_language(page):
    assert {block.language for block in page.blocks} <= {*CHECKED_LANGUAGES, "", "text"}
    code = re.compile(r"^(from \S+ )?import \w", re.MULTILINE)
    assert [b.line for b in page.blocks if b.language != "python" and code.search(b.text)] == []


@having(lambda block: block.language == "toml")
def test_toml_describes_jobs(page, tmp_path):
    for block in page.blocks:
        if block.language == "toml":
            (tmp_path / "mesh.toml").write_text(block.text)
            for name, table in tomllib.loads(block.text)["hosts"].items():
                assert read_job(name, tmp_path / "mesh.toml").kind == table["kind"]


class Parsed(BaseException):
    """Ends a program once it has accepted its arguments."""


@pytest.fixture
def parse_only(monkeypatch):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(*arguments):
        raise Parsed(parse(*arguments))

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)


@pages(lambda page: any(page.commands))
def test_commands_are_accepted(page, parse_only, monkeypatch):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for words in page.commands:
        match words:
            case ["mesh", *arguments]:
                with pytest.raises(Parsed):
                    mesh(arguments)
            case ["python", path, _, *_] if path.startswith("examples/"):
                monkeypatch.setattr(sys, "argv", words[1:])
                with pytest.raises(Parsed):
                    runpy.run_path(str(ROOT / path), run_name="__main__")
            case ["make", target, *_]:
                assert target in targets


@pages()
def test_commands_in_the_text_and_their_options_exist(page, capsys):
    for span in page.spans:
        if command := re.match(r"mesh ([a-z]+)", span):
            with pytest.raises(SystemExit, match="0"):
                mesh([command[1], "--help"])
            assert set(OPTION.findall(span)) <= set(OPTION.findall(capsys.readouterr().out)), span


@pages()
def test_links_and_the_files_that_it_names_exist(page):
    for link in page.links:
        if not link.startswith("https://"):
            name, _, anchor = link.partition("#")
            target = page.path.parent / name if name else page.path
            assert target.exists(), link
            assert not anchor or anchor in Page(target).anchors, link
    file = re.compile(r"(benchmarks|debugger|docs|examples|protos|tests|mesh_\w+)/[\w/]*(\.\w+)?")
    assert [
        span for span in page.spans if file.fullmatch(span) and not (ROOT / span).exists()
    ] == []


def test_the_readme_leads_to_every_page():
    linked = {link.partition("#")[0] for link in PAGES["README.md"].links}
    assert PAGES.keys() - linked == {"README.md"}


def test_every_example_is_named_by_a_test_file_that_uses_it():
    used = set()
    for test in Path(__file__).parents[1].rglob("test_*.py"):
        source = test.read_text()
        for constant, name in re.findall(r'^(\w+) = .*"examples" / "(.+)"$', source, re.MULTILINE):
            if len(re.findall(rf"\b{constant}\b", source)) > 1:
                used.add(name)
    assert {path.name for path in ROOT.glob("examples/*.py")} - used == set()
