"""Copies tensors on a background thread, in order with the caller's CUDA work."""

import contextlib
from collections.abc import Iterable

import torch


class Copies:
    """Make it on the caller's thread, with the tensors that will be read or written."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        devices = {tensor.device for tensor in tensors if tensor.is_cuda}
        self._streams = [torch.cuda.current_stream(device) for device in devices]

    def run(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Copy each second tensor to the first. It returns when the bytes have arrived."""
        with contextlib.ExitStack() as stack, torch.inference_mode():
            for stream in self._streams:
                torch.cuda.set_device(stream.device)  # A new thread starts on device 0.
                stack.enter_context(torch.cuda.stream(stream))
            for target, source in pairs:
                target.copy_(source)
