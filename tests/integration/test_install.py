"""The package as users get it: an sdist, a wheel, and `pip install git+...`."""

import importlib.metadata
import os
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

pytestmark = pytest.mark.timeout(600)  # pip downloads.

ROOT = Path(__file__).parents[2]
PINS = ROOT / "requirements" / "constraints.txt"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PACKAGES = {
    "mesh_client": ROOT,
    "mesh_server": ROOT,
    "debugger": ROOT,
    "mesh_api": ROOT / "protos",
}
EXAMPLE = "examples/train_ddp.py"

IMPORT_EVERYTHING = """
import importlib, pkgutil, sys

for name in sys.argv[1:]:
    package = importlib.import_module(name)
    for module in pkgutil.walk_packages(package.__path__, f"{name}."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
"""

LOCATE = """
import sys
from mesh_client import Actor, endpoint, this_host

def locate(names):
    return [*(__import__(name).__file__ for name in names), *sys.path]

class Locator(Actor):
    @endpoint
    def locate(self, names):
        return locate(names)

remote = this_host().spawn_procs().spawn("locator", Locator).locate.call_one(sys.argv[1:])
print(*locate(sys.argv[1:]), *remote.get(), sep="\\n")
"""


def succeed(*command, cwd, **variables):
    """Return a command's stdout. No variable leads it to this checkout."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    done = subprocess.run(command, cwd=cwd, env=env | variables, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout


def with_its_requirements(name):
    """The installed distributions that `pip install NAME` would bring."""
    found, seen, wanted = {}, set(), [(name, "")]
    while wanted:
        if (item := wanted.pop()) not in seen:
            seen.add(item)
            name, extra = item
            found[name] = importlib.metadata.distribution(name)
            for each in map(Requirement, found[name].requires or ()):
                if not each.marker or each.marker.evaluate({"extra": extra}):
                    wanted += [(canonicalize_name(each.name), its) for its in ("", *each.extras)]
    return found.values()


@pytest.fixture(scope="module")
def torch_alone(tmp_path_factory):
    """A directory of links to our torch and to what it requires, which saves installing them.

    It holds nothing else, so it cannot make up for a dependency that we fail to declare.
    """
    directory = tmp_path_factory.mktemp("torch")
    for distribution in with_its_requirements("torch"):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (directory / name).exists():
                (directory / name).symlink_to(distribution.locate_file(name))
    return directory


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    """The directory of an unpacked sdist."""
    directory = tmp_path_factory.mktemp("sdist")
    succeed(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", directory, cwd=ROOT)
    (path,) = directory.iterdir()
    with tarfile.open(path) as archive:
        archive.extractall(directory, filter="data")
    return directory / path.name.removesuffix(".tar.gz")


@pytest.fixture(scope="module")
def wheel(sdist):
    """Built from the sdist, so it also shows that the sdist lacks nothing."""
    directory = sdist.with_name("wheel")
    succeed(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory, cwd=sdist)
    (path,) = directory.iterdir()
    return path


class Installation:
    """A new virtual environment, and a working directory, both outside the checkout."""

    def __init__(self, directory, torch_alone):
        self.directory, self._prefix = directory / "work", directory / "venv"
        self.directory.mkdir()
        venv.create(self._prefix, symlinks=True)
        self._job_dir = Path(sysconfig.get_path("purelib", "venv", {"base": self._prefix}))
        (self._job_dir / "torch.pth").write_text(f"{torch_alone}\n")

    def run(self, program, *args):
        return succeed(self._prefix / "bin" / program, *args, cwd=self.directory)

    def install(self, url, extras):
        pip = [sys.executable, "-m", "pip", "--python", self._prefix / "bin" / "python"]
        install = ["install", "--no-compile", f"actormesh[{extras}] @ {url}"]
        log = succeed(*pip, *install, cwd=self.directory, PIP_CONSTRAINT=PINS.as_uri())
        assert "Requirement already satisfied: torch" in log, "the extra does not ask for torch"

    def check_that_it_stands_alone(self):
        """In a script and in its procs."""
        paths = [Path(each) for each in self.run("python", "-c", LOCATE, *PACKAGES).splitlines()]
        packages = [path for path in paths if path.name == "__init__.py"]
        assert packages == 2 * [self._job_dir / name / "__init__.py" for name in PACKAGES]
        assert not [path for path in paths if path.is_relative_to(ROOT)]
        assert "credentials" in self.run("mesh", "--help")

    def check_that_it_trains(self, example):
        (self.directory / "train.py").write_text(example)
        assert "The weights of all 2 ranks agree." in self.run("python", "train.py", "--steps", "3")
        assert (self.directory / "train_ddp.pt").exists()


@pytest.fixture
def installation(tmp_path, torch_alone):
    return Installation(tmp_path, torch_alone)


def test_a_wheel_runs_the_ddp_example(installation, wheel, sdist):
    installation.install(wheel.as_uri(), "examples,editor")
    installation.check_that_it_stands_alone()
    installation.run("python", "-c", IMPORT_EVERYTHING, *PACKAGES)
    installation.check_that_it_trains((sdist / EXAMPLE).read_text())


def test_an_install_from_git_runs_the_ddp_example(installation):
    """It takes the last commit, and not the working tree."""
    commit = succeed("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    url = ROOT.as_uri().replace("//", "//localhost", 1)  # With an extra, pip 23 wants a host.
    installation.install(f"git+{url}@{commit}", "examples")
    installation.check_that_it_stands_alone()
    installation.check_that_it_trains(succeed("git", "show", f"{commit}:{EXAMPLE}", cwd=ROOT))


def test_the_wheel_holds_the_packages_with_their_types_protos_and_page_and_nothing_else(wheel):
    expected = {
        path.relative_to(root).as_posix()
        for name, root in PACKAGES.items()
        for path in (root / name).rglob("*")
        if path.suffix in (".py", ".pyi", ".proto")
    } | {f"{name}/py.typed" for name in PACKAGES}
    page = [*ROOT.glob("mesh_client/dashboard/static/**/*.*"), *ROOT.glob("*/dashboard/vendor/*/*")]
    expected |= {path.relative_to(ROOT).as_posix() for path in page}
    assert {path.name for path in page} >= {"index.html", "main.js", "base.css", "LICENSE"}
    metadata = f"actormesh-{PROJECT['version']}.dist-info/"
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if not name.startswith(metadata)} == expected
        assert b"mesh = mesh_client." in archive.read(f"{metadata}entry_points.txt")
    assert "mesh_api/v1/endpoints.proto" in expected and wheel.name.endswith("py3-none-any.whl")


def test_the_sdist_holds_what_make_needs_and_no_stray_file(sdist):
    assert {path.name for path in sdist.iterdir()} == {
        *("mesh_client", "mesh_server", "debugger", "protos"),
        *("benchmarks", "docs", "examples", "requirements", "tests"),
        *("CHANGELOG.md", "Makefile", "README.md", "pyproject.toml", "PKG-INFO", ".gitignore"),
    }
    assert not list(sdist.rglob("*.pyc"))


def versions(lines):
    requirements = [Requirement(line) for line in lines if line and not line.startswith("#")]
    return {
        each.name: Version(specifier.version)
        for each in requirements
        for specifier in each.specifier
    }


def test_the_oldest_environment_has_the_floor_of_every_dependency():
    declared = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["otlp"]]
    floors = {canonicalize_name(name): floor for name, floor in versions(declared).items()}
    assert len(floors) == len(declared), "a dependency has no floor"
    oldest = versions(PINS.with_name("oldest.txt").read_text().splitlines())
    assert floors.items() <= {canonicalize_name(name): v for name, v in oldest.items()}.items()
    assert oldest.keys() <= versions(PINS.read_text().splitlines()).keys()
