"""The distributed tensors example, run as a user runs it."""

from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "distributed_tensors.py"


def test_data_parallel_and_pipelined_losses_match_one_process_and_fall(run, doctor):
    source = """
        import runpy
        runpy.run_path(sys.argv[1], run_name="__main__")
    """
    _, *rows = run(source, EXAMPLE).succeed()
    steps, single, parallel, pipelined = zip(
        *(map(float, row.split()) for row in rows), strict=True
    )
    assert steps == tuple(range(20))
    assert parallel == pytest.approx(single, abs=1e-5)
    assert pipelined == pytest.approx(single, abs=1e-5)
    assert single[-1] < single[0] / 10
    assert doctor() == []
