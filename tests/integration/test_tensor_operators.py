"""A seeded sample of torch's operators and modules gives on a mesh what it gives eagerly."""

import json
import os
import sys

import pytest

from support import WAIT

OPERATORS, MODULES = 120, 25


@pytest.mark.timeout(6 * WAIT)
def test_forward_and_backward_match_eager_torch_or_are_refused_clearly(run):
    source = f"""
        from support.tensor_survey import main
        main({OPERATORS}, {MODULES})
    """
    script = run(source, env={"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"})
    assert script.process.wait(5 * WAIT) == 0
    operators, modules = json.loads(script.stdout).values()
    assert operators["wrong"] + modules["wrong"] == []
    assert len(operators["matched"]) >= 0.85 * OPERATORS and operators["data-dependent"]
    assert len(modules["matched"]) >= 0.75 * MODULES
