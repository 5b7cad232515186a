"""Compares the tensor engine with eager torch on samples from torch's own test databases.

`OpInfo` has operators and `ModuleInfo` has `nn` modules. Each sample runs forward and backward from
one seed, once eagerly and once on a mesh. Importing the databases freezes torch's global flags, so
this runs as a script: `python -m support.tensor_survey [OPERATORS MODULES [SEED]]`, in `tests/`.
Without arguments it surveys them whole.

A sample is excluded only if eager torch refuses it, its output is uninitialised, or it needs a GPU.
"""

import collections
import functools
import json
import random
import sys
import warnings

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from mesh_client import this_host
from mesh_client.tensor import DataDependentError, Tensor, fetch_shard
from support import WAIT

DTYPES = torch.float32, torch.int64, torch.complex64

# An operator or a module gets the first of these that any of its samples got.
VERDICTS = "wrong", "data-dependent", "not dense", "lazy", "matched", "excluded"


class Tags(TorchDispatchMode):
    """Collects what torch says of the kernels that a call runs, and whether all is dense."""

    def __init__(self):
        super().__init__()
        self.seen, self.is_dense = set(), True

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.update(function.tags)
        result = function(*args, **(kwargs or {}))
        self.is_dense &= not any(map(is_sparse, pytree.tree_leaves((args, result))))
        return result


def is_sparse(value):
    return torch.is_tensor(value) and (value.layout is not torch.strided or value.is_nested)


def tensors_in(value):
    return [each for each in pytree.tree_leaves(value) if torch.is_tensor(each)]


def replicate(local, narrow=False):
    """Copy a tensor's whole storage, to the active mesh if there is one, and view it alike."""
    if is_sparse(local):
        return torch.ones(()) * local.detach()
    count = local.untyped_storage().nbytes() // local.itemsize
    dtype = torch.bfloat16 if narrow and local.dtype is torch.float32 else local.dtype
    storage = torch.empty(count, dtype=dtype).copy_(local.detach().as_strided((count,), (1,), 0))
    view = storage.as_strided(local.shape, local.stride(), local.storage_offset())
    return view.requires_grad_(local.requires_grad)


def forward_and_backward(build, arguments, precision):
    """Return the outputs, the gradients and the state of what `build` gives, called once.

    With "autocast" or "mixed" the first argument is in bfloat16, and the rest stay in float32.
    """
    torch.manual_seed(0)
    function = build()
    (first, *rest), kwargs = arguments
    narrow = functools.partial(replicate, narrow=precision != "plain")
    first = pytree.tree_map_only(torch.Tensor, narrow, first)
    rest, kwargs = pytree.tree_map_only(torch.Tensor, replicate, (rest, kwargs))
    with torch.autocast("cpu", enabled=precision == "autocast"):
        result = function(first, *rest, **kwargs)
    is_module = isinstance(function, torch.nn.Module)
    leaves = tensors_in((first, rest, kwargs, list(function.parameters()) if is_module else ()))
    leaves = [each for each in leaves if each.requires_grad]
    outputs = [each for each in tensors_in(result) if each.requires_grad]
    gradients = ()
    if leaves and outputs:
        weights = [torch.rand(each.shape, dtype=each.dtype) for each in outputs]
        gradients = torch.autograd.grad(outputs, leaves, weights, allow_unused=True)
    return pytree.tree_leaves((result, gradients, list(function.buffers()) if is_module else ()))


def shapes(value):
    return [(tuple(each.shape), each.dtype) for each in tensors_in(value)]


def judge(procs, call):
    """Return the verdict on one sample, or raise if it is wrong."""
    try:
        with Tags() as tags:
            call()
        expected = call()  # Under a dispatch mode, torch may take another path.
    except Exception:
        return "excluded"
    try:
        with procs.activate():
            result = call()
    except DataDependentError:
        if torch.Tag.dynamic_output_shape in tags.seen:
            return "data-dependent"
        raise
    except NotImplementedError as error:
        if not tags.is_dense and "cannot be distributed" in str(error):
            return "not dense"
        if "lazy module" in str(error):
            return "lazy"
        raise
    assert all(isinstance(each, Tensor) for each in tensors_in(result)), "it is local"
    assert shapes(result) == shapes(expected), f"{shapes(result)} is not {shapes(expected)}"
    fetched = fetch_shard(result, ranks=1).get(WAIT)
    for at, (ours, theirs) in enumerate(zip(fetched, expected, strict=True)):
        if torch.is_tensor(theirs):
            torch.testing.assert_close(ours, theirs, equal_nan=True, msg=f"leaf {at}: {{}}".format)
        else:
            assert repr(ours) == repr(theirs)
    return "matched"


def samples_of_operator(operator):
    from torch.testing._internal.common_device_type import onlyCUDA

    dtypes = [each for each in DTYPES if each in operator.supported_dtypes("cpu")]
    if not dtypes or onlyCUDA in operator.decorators or operator.has_nondeterministic_output:
        return []
    has_gradient = operator.supports_autograd and dtypes[0] is not torch.int64
    samples = operator.sample_inputs("cpu", dtypes[0], requires_grad=has_gradient)

    def in_place(first, *args, **kwargs):
        return operator.inplace_variant(first.clone(), *args, **kwargs)

    return [
        (lambda function=function: function, ((each.input, *each.args), each.kwargs))
        for each in samples
        for function in (operator, operator, in_place)
        if function is operator or (operator.inplace_variant and not each.broadcasts_input)
    ]


def samples_of_module(module):
    def build(given, training):
        args, kwargs = pytree.tree_map_only(torch.Tensor, replicate, (given.args, given.kwargs))
        return module.module_cls(*args, **kwargs).train(training)

    options = {"device": "cpu", "dtype": torch.float32, "requires_grad": True}
    return [
        (
            functools.partial(build, each.constructor_input, training),
            (each.forward_input.args, each.forward_input.kwargs),
        )
        for training in (True, False)
        for each in module.module_inputs_func(module, training=training, **options)
        if each.forward_input.args
    ]


def survey(procs, database, samples_of, count, seed):
    """Return, for each verdict, the names of the entries that got it."""
    found, chance = collections.defaultdict(list), random.Random(seed)
    for name in chance.sample(sorted(database), len(database) if count is None else count):
        torch.manual_seed(seed)
        samples, verdicts, detail = samples_of(database[name]), ["excluded"], ""
        for precision in ("plain", "plain", "autocast", "mixed") if samples else ():
            build, arguments = chance.choice(samples)
            call = functools.partial(forward_and_backward, build, arguments, precision)
            try:
                verdicts.append(judge(procs, call))
            except Exception as error:
                verdicts.append("wrong")
                described = pytree.tree_map_only(torch.Tensor, lambda t: list(t.shape), arguments)
                said = f"{error!s:.150} {str(error)[150:][-200:]}"
                detail = f", {precision}: {said} for {described!s:.200}"
        found[min(verdicts, key=VERDICTS.index)].append(name + detail)
    return {verdict: found[verdict] for verdict in VERDICTS}


def main(operators=None, modules=None, seed=0):
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    warnings.simplefilter("ignore")  # The databases cover deprecated operators too.
    procs = this_host().spawn_procs({"ranks": 2})
    by_name = {each.full_name: each for each in op_db}
    found = {"operators": survey(procs, by_name, samples_of_operator, operators, seed)}
    by_name = {each.name: each for each in module_db}
    found["modules"] = survey(procs, by_name, samples_of_module, modules, seed)
    print(json.dumps(found, indent=2))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
