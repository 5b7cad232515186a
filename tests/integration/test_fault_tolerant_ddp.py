"""The fault-tolerant DDP example, run as a user runs it and with more failures."""

import re
from pathlib import Path

import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "fault_tolerant_ddp.py"
TRAINING = 150
"""Seconds for two trainings that only a hang reaches, on a busy machine too."""


def first_steps(script):
    return [int(step) for step in re.findall(r"Training from step (\d+)", script.stdout)]


def test_killed_rank_is_named_and_training_resumes_from_the_checkpoint(run, doctor):
    script = run("import runpy; runpy.run_path(sys.argv[1], run_name='__main__')", EXAMPLE)
    assert script.wait(TRAINING) == 0
    assert first_steps(script) == [0, 0, 20]
    assert len(re.findall(r"^rank 1 of .* was killed by SIGKILL", script.stdout, re.M)) == 1
    assert script.stdout.endswith("bit for bit.\n")
    # Only rank 0 saves, so on a slow enough disk it really is a straggler.
    [killed] = [finding for finding in doctor() if finding.kind != "straggler"]
    assert killed.ranks == (1,) and killed.summary.endswith("was killed by SIGKILL")


def test_weights_are_exact_after_deaths_before_and_after_the_first_checkpoint(run, tmp_path):
    source = """
        import pathlib, runpy, torch
        train, folder = runpy.run_path(sys.argv[1])["train"], pathlib.Path(sys.argv[2])
        runs = train(folder / "calm.pt", set()), train(folder / "disturbed.pt", {0, 59})
        torch.save(runs, folder / "runs.pt")
    """
    script = run(source, EXAMPLE, tmp_path)
    assert script.wait(TRAINING) == 0
    assert first_steps(script) == [0, 0, 0, 50]
    calm, disturbed = torch.load(tmp_path / "runs.pt")
    torch.testing.assert_close(disturbed, calm, rtol=0, atol=0)
    torch.manual_seed(0)
    assert not calm[0]["0.weight"].equal(torch.nn.Linear(8, 64).weight), "it has not trained"
