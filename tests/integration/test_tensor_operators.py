"""Operators from torch's own `OpInfo` database give on a mesh what they give eagerly.

Importing that database freezes torch's global flags, so the survey runs as a script.
`python tests/test_tensor_operators.py` surveys the whole database.

An input is excluded only if torch marks its output as random or uninitialised, or its operator as
needing a GPU.
"""

import collections
import json
import os
import random
import sys
import warnings

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from mesh_client import this_host
from mesh_client.tensor import DataDependentError, Tensor, fetch_shard
from support import WAIT

SEED, OPERATORS, INPUTS = 0, 200, 3
DTYPES = torch.float32, torch.int64, torch.complex64

# An operator gets the first of these that any of its inputs got.
VERDICTS = "wrong", "data-dependent", "not dense", "matched", "excluded"


class Tags(TorchDispatchMode):
    """Collects what torch says of the kernels that a call runs."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.update(function.tags)
        return function(*args, **(kwargs or {}))


def is_sparse(value):
    return isinstance(value, torch.Tensor) and value.layout is not torch.strided


def replicate(local):
    """Copy a tensor's whole storage, to the active mesh if there is one, and view it alike."""
    if is_sparse(local):
        return torch.ones(()) * local
    count = local.untyped_storage().nbytes() // local.itemsize
    storage = torch.empty(count, dtype=local.dtype).copy_(local.as_strided((count,), (1,), 0))
    return storage.as_strided(local.shape, local.stride(), local.storage_offset())


def assert_same(actual, expected):
    for ours, theirs in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        if isinstance(theirs, torch.Tensor):
            torch.testing.assert_close(ours, theirs, equal_nan=True)
        else:
            assert repr(ours) == repr(theirs)


def shapes(value):
    tensors = [each for each in pytree.tree_leaves(value) if isinstance(each, torch.Tensor)]
    return [(each.shape, each.dtype) for each in tensors]


def judge(procs, operator, sample):
    """Return the verdict on one input, or raise if it is wrong."""
    arguments = (sample.input, *sample.args), sample.kwargs

    def call():
        args, kwargs = pytree.tree_map_only(torch.Tensor, replicate, arguments)
        return operator(*args, **kwargs)

    with Tags() as tags:
        call()
    if torch.Tag.nondeterministic_seeded in tags.seen:
        return "excluded"
    expected = call()  # Under a dispatch mode, torch may take another path.
    try:
        with procs.activate():
            result = call()
    except DataDependentError:
        if torch.Tag.dynamic_output_shape in tags.seen:
            return "data-dependent"
        raise
    except NotImplementedError as error:
        is_dense = not any(map(is_sparse, pytree.tree_leaves((arguments, expected))))
        if not is_dense and "cannot be distributed" in str(error):
            return "not dense"
        raise
    leaves = pytree.tree_leaves(result)
    assert all(isinstance(each, Tensor) for each in leaves if torch.is_tensor(each)), "it is local"
    assert shapes(result) == shapes(expected), f"{shapes(result)} is not {shapes(expected)}"
    assert_same(fetch_shard(leaves, ranks=1).get(WAIT), expected)
    return "matched"


def inputs_of(operator):
    """Draw a few inputs, unless the output is uninitialised or the operator needs a GPU."""
    from torch.testing._internal.common_device_type import onlyCUDA

    dtypes = [each for each in DTYPES if each in operator.supported_dtypes("cpu")]
    needs_gpu = not dtypes or onlyCUDA in operator.decorators
    if operator.has_nondeterministic_output or needs_gpu:
        return []
    torch.manual_seed(SEED)
    samples = list(operator.sample_inputs("cpu", dtypes[0]))
    return random.Random(SEED).sample(samples, min(INPUTS, len(samples)))


def survey(count=None):
    """Return, for each verdict, the names of the operators that got it."""
    from torch.testing._internal.common_methods_invocations import op_db

    procs, found = this_host().spawn_procs({"ranks": 2}), collections.defaultdict(list)
    database = sorted(op_db, key=lambda each: each.full_name)
    for operator in random.Random(SEED).sample(database, count or len(database)):
        verdicts, detail = ["excluded"], ""
        for sample in inputs_of(operator):
            try:
                verdicts.append(judge(procs, operator, sample))
            except Exception as error:
                verdicts.append("wrong")
                detail = f": {error!r:.400} for {sample.summary():.300}"
        found[min(verdicts, key=VERDICTS.index)].append(operator.full_name + detail)
    return {verdict: found[verdict] for verdict in VERDICTS}


@pytest.mark.timeout(6 * WAIT)
def test_a_seeded_sample_of_operators_matches_eager_torch_or_is_refused_clearly(run):
    source = """
        import runpy
        del sys.argv[0]
        runpy.run_path(sys.argv[0], run_name="__main__")
    """
    script = run(source, __file__, OPERATORS, env={"PYTHONPATH": os.pathsep.join(sys.path)})
    assert script.process.wait(5 * WAIT) == 0
    found = json.loads(script.stdout)
    assert found["wrong"] == []
    assert len(found["matched"]) >= 150
    assert found["data-dependent"]


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # The database covers deprecated operators too.
    print(json.dumps(survey(*map(int, sys.argv[1:])), indent=2))
