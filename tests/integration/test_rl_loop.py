"""The RL example, run as a user runs it and then without its failure."""

import re
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "rl_loop.py"


def test_reward_rises_and_a_killed_generator_changes_nothing(run):
    source = """
        import runpy
        runpy.run_path(sys.argv[1], run_name="__main__")["train"](kill_at=None)
    """
    script = run(source, EXAMPLE)
    assert script.wait() == 0
    killed = re.findall(r"^rank (\d) of .*'generators'.* killed by SIGKILL", script.stdout, re.M)
    assert killed == ["1"]
    [(first, last)] = re.findall(r"rose from (\d\.\d+) to (\d\.\d+)", script.stdout)
    assert float(first) < 0.4 and float(last) > 0.75
    progress = re.findall(r"^step .*", script.stdout, re.M)
    assert len(progress) == 12 and progress[:6] == progress[6:]
