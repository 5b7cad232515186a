"""The DDP example, run as a user runs it, and its checks of input and results."""

import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from support import WAIT

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_ddp.py"
VERSE = "Der Bär läuft über die Brücke.\n" * 20


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


def test_it_learns_a_text_and_saves_what_it_learned(example, tmp_path, doctor):
    (tmp_path / "verse.txt").write_text(VERSE, encoding="utf-8")
    command = [sys.executable, EXAMPLE, "--text", "verse.txt", "--steps", "40"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=3 * WAIT)

    assert run.returncode == 0, run.stderr
    first, last = map(float, re.search(r"from (\d+\.\d+) to (\d+\.\d+)", run.stdout).groups())
    assert last < first / 4
    assert "40/40" in run.stderr and "loss=" in run.stderr
    assert "all 2 ranks agree" in run.stdout
    # Only rank 0 draws the progress bar, so on a slow machine it really can be a straggler.
    assert [finding for finding in doctor() if finding.kind != "straggler"] == []
    assert "Brücke" in run.stdout.partition("A sample:")[2]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["train_ddp.pt", "verse.txt"]

    checkpoint = torch.load(tmp_path / "train_ddp.pt")
    assert checkpoint["version"] == 1
    assert set(checkpoint["alphabet"]) == set(VERSE)
    model = example.CharModel(len(checkpoint["alphabet"]))
    model.load_state_dict(checkpoint["weights"])
    tokens = torch.tensor([checkpoint["alphabet"].index(each) for each in VERSE[:41]])
    assert (model(tokens[None, :-1])[0].argmax(1) == tokens[1:]).float().mean() > 0.8


def test_model_cannot_see_ahead(example):
    model = example.CharModel(4)
    one, other = model(torch.tensor([[0, 1, 2], [0, 1, 3]]))
    torch.testing.assert_close(one[:2], other[:2])
    assert not torch.allclose(one[2], other[2])


def test_bom_and_crlf_read_as_a_clean_file(example, tmp_path):
    path = tmp_path / "windows.txt"
    path.write_text(VERSE, encoding="utf-8-sig", newline="\r\n")
    assert example.read_text(str(path)) == VERSE


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "absent.txt"], "cannot read absent.txt: No such file"),
        (["--text", "latin.txt"], "latin.txt is not UTF-8"),
        (["--text", "short.txt"], "short.txt has 5 characters, and training needs at least 49"),
        (["--ranks", "0"], "--ranks: 0 is not a positive integer"),
        (["--steps", "many"], "--steps: many is not a positive integer"),
        (["--checkpoint", "absent/model.pt"], "absent/model.pt is not a file in a writable"),
        (["--checkpoint", "."], ". is not a file in a writable"),
    ],
)
def test_bad_input_is_refused(example, tmp_path, monkeypatch, capsys, arguments, message):
    (tmp_path / "latin.txt").write_text(VERSE, encoding="latin-1")
    (tmp_path / "short.txt").write_text("brief")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train_ddp.py", *arguments])
    with pytest.raises(SystemExit, match="2"):
        example.main()
    assert message in capsys.readouterr().err


def test_ranks_that_disagree_are_an_error(example):
    same, drifted = torch.zeros(2), torch.tensor([0, 1e-9])
    with pytest.raises(SystemExit, match=r"ranks 0 and 2 disagree on bias$"):
        example.agreed([{"weight": same, "bias": bias} for bias in (same, same, drifted)])


def test_failed_save_keeps_the_previous_checkpoint(example, tmp_path):
    path = tmp_path / "model.pt"
    example.save(path, "old", {})
    with pytest.raises(TypeError, match="cannot pickle"):
        example.save(path, "new", {"weight": (each for each in ())})
    assert torch.load(path)["alphabet"] == "old"
