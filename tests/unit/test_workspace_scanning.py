"""What a sync leaves out: credentials, and whatever git itself ignores."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mesh_client.workspace.scanning import scan

STORED = Path(__file__).with_name("stored")


@pytest.fixture
def repo(tmp_path, monkeypatch):
    """A new repository, of a user who has no settings."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    for name in ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_DIR", "GIT_INDEX_FILE"):
        monkeypatch.delenv(name, raising=False)
    git(tmp_path, "init", "repo")
    return tmp_path / "repo"


def git(directory, *arguments):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@b", *arguments]
    return subprocess.run(command, cwd=directory, check=True, capture_output=True, text=True).stdout


def write(top, files):
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)


def sent(top, use_gitignore=True):
    found = scan(top, use_gitignore=use_gitignore)
    return found.stamps.keys() - found.directories


def seen_by_git(top):
    return set(git(top, "ls-files", "--cached", "--others", "--exclude-standard").split())


def test_a_tracked_file_is_sent_although_gitignore_matches_it(repo):
    files = "data/__init__.py data/deep/loader.py data/deep/scratch.py data/big.bin a.bin b.bin"
    write(repo / "src", dict.fromkeys(files.split(), ""))
    write(repo, {".gitignore": "data/\n*.bin\n!*.py"})
    git(repo / "src", "add", "--force", "data/__init__.py", "data/deep/loader.py", "a.bin")
    assert sent(repo / "src") == {"data/__init__.py", "data/deep/loader.py", "a.bin"}
    assert sent(repo) == seen_by_git(repo)


@pytest.mark.parametrize("setting", ["default", "xdg", "included"])
@pytest.mark.parametrize("is_linked", [False, True])
def test_what_is_sent_is_what_git_sees(repo, tmp_path, monkeypatch, setting, is_linked):
    personal = {"default": ".config/git/ignore", "xdg": "xdg/git/ignore", "included": "mine"}
    write(tmp_path, {personal[setting]: "*.key\n/src/top\nlib/\n"})
    if setting == "xdg":
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "xdg"))
    if setting == "included":
        write(tmp_path, {".gitconfig": "[include]\npath=b", "b": "[core]\nexcludesFile=~/mine"})
    write(repo, {".git/info/exclude": ".env\n!public.key\n/src/a/local\n*.txt\n"})
    git(repo, "commit", "--allow-empty", "-m", "first")
    if is_linked:
        git(repo, "worktree", "add", repo := tmp_path / "linked")
    files = ".env a/.env a/local local top a/top x.key public.key kept.txt x.txt lib/in lib/out"
    write(repo / "src", dict.fromkeys(files.split(), "") | {".gitignore": "!kept.txt"})
    git(repo, "add", "--force", "src/lib/in")
    (tmp_path / "link").symlink_to(repo / "src")
    assert sent(repo / "src") == {
        ".gitignore",
        "local",
        "a/top",
        "public.key",
        "kept.txt",
        "lib/in",
    }
    for top in (repo, repo / "src", repo / "src/a", tmp_path / "link"):
        assert sent(top) == seen_by_git(top)


def test_a_repository_inside_the_tree_has_its_own_exclude_file(repo, tmp_path):
    git(repo, "init", "--separate-git-dir", tmp_path / "elsewhere", "inner")
    write(tmp_path, {"elsewhere/info/exclude": "/.env"})
    write(repo, dict.fromkeys([".env", "inner/.env", "inner/a/.env"], ""))
    assert sent(repo) == {".env", "inner/a/.env"}


def test_an_excluded_directory_that_is_asked_for_is_sent_without_its_secrets(repo):
    write(repo, {".git/info/exclude": "scratch/\n.env", "scratch/.env": "", "scratch/a.py": ""})
    assert sent(repo / "scratch") == {"a.py"}


def test_ignore_files_apply_without_git_and_outside_a_repository(repo, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    write(tmp_path, {".config/git/ignore": "*.key", "plain/a.key": "", "plain/a.py": ""})
    write(repo, {".git/info/exclude": ".env", ".env": "", "a.key": "", "a.py": ""})
    assert sent(repo) == sent(tmp_path / "plain") == {"a.py"}


def test_credentials_are_left_out_even_in_a_saved_job(repo):
    write(repo, {".gitignore": "!*.json", "a/credentials.json": "{}", "own.json": '{"token": 1}'})
    shutil.copy(STORED / "credentials.json", repo / "credentials.json.old")
    shutil.copy(STORED / "process.json", repo / "job.json")
    for file in repo.glob("*.json*"):
        file.chmod(0o600)
    assert sent(repo) == {".gitignore", "own.json"}
    assert sent(repo, use_gitignore=False) == {".gitignore", "own.json", "a/credentials.json"}


@pytest.mark.parametrize("directory", ["new/secrets", ".", "src"])
def test_mesh_credentials_hides_the_credentials_from_git_and_nothing_else(repo, directory):
    write(repo, {".gitignore": "*.log", "a.log": "", "src/a.py": ""})
    command = [sys.executable, "-m", "mesh_client.cli", "credentials", directory]
    subprocess.run(command, cwd=repo, check=True, capture_output=True)
    assert os.path.exists(repo / directory / "credentials.json")
    assert seen_by_git(repo) - {"src/.gitignore"} == {".gitignore", "src/a.py"}
