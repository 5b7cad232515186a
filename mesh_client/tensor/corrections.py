"""Corrects the results of torch's fake tensors, where they differ from those of its CPU kernels.

A wrong dtype would round a value, or be refused by the kernel of the backward pass. Most of these
arise when a bfloat16 input meets float32 parameters, as under autocast.
"""

from collections.abc import Callable
from typing import Any

import torch

Correction = Callable[[dict[str, Any], Any], Any]
"""Takes an operator's fake arguments by name and its fake result, and returns the right result."""


def _statistics(arguments: dict[str, Any], result: Any) -> Any:
    """A norm keeps its mean and deviation in the dtype of its parameters."""
    names = "weight", "bias", "running_mean", "running_var"
    given = [arguments[name] for name in names if arguments.get(name) is not None]
    output, mean, deviation, *rest = result
    dtype = (given[0] if given else output).dtype
    return output, mean.to(dtype), deviation.to(dtype), *rest


def _parameter_gradients(arguments: dict[str, Any], result: Any) -> Any:
    """So it does the gradients of its weight and bias."""
    given = [arguments[name] for name in ("weight", "bias") if arguments.get(name) is not None]
    dtypes = arguments["input"].dtype, *[(given or [arguments["input"]])[0].dtype] * 2
    return tuple(
        None if each is None else each.to(dtype) for each, dtype in zip(result, dtypes, strict=True)
    )


def _first_dtype(arguments: dict[str, Any], result: Any) -> Any:
    """The result has the dtype of the first tensor, with no promotion."""
    return result.to(next(filter(torch.is_tensor, arguments.values())).dtype)


def _one_sample(arguments: dict[str, Any], result: Any) -> Any:
    """The loss of one sample has no dimension."""
    loss, is_target = result
    return loss.new_empty(()) if arguments["self"].ndim <= 1 else loss, is_target


_CORRECTIONS: dict[str, Correction] = {
    "native_layer_norm": _statistics,
    "native_group_norm": _statistics,
    "native_batch_norm": _statistics,
    "_native_batch_norm_legit": _statistics,
    "_native_batch_norm_legit_no_training": _statistics,
    "_batch_norm_with_update": _statistics,
    "native_layer_norm_backward": _parameter_gradients,
    "native_group_norm_backward": _parameter_gradients,
    "native_batch_norm_backward": _parameter_gradients,
    "normal": _first_dtype,
    "soft_margin_loss": _first_dtype,
    "multilabel_margin_loss_forward": _one_sample,
}


def corrected(function: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """Return an operator's fake result as its kernel would give it. Call it in `fake_mode`."""
    schema = function._schema
    correct = _CORRECTIONS.get(schema.name.removeprefix("aten::"))
    tensors = [each for each in args if torch.is_tensor(each)]
    if not (correct and tensors and tensors[0].device.type == "cpu"):
        return result
    if any(each.is_out for each in schema.arguments):
        return result
    names = (each.name for each in schema.arguments)
    return correct(dict(zip(names, args, strict=False)) | kwargs, result)
