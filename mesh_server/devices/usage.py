"""Asks NVIDIA's management library how busy the GPUs are. That does not start CUDA."""

import ctypes
import functools
from typing import Any

from mesh_api.v1.history_pb2 import GpuUsage
from mesh_server.devices.visible import visible_gpus

_LIBRARY = "libnvidia-ml.so.1"


def measure_gpus() -> list[GpuUsage]:
    """Return the use of each of `visible_gpus`, or nothing if there is no driver. It blocks."""
    nvml, handles = _open()
    return [_usage_of(nvml, handle) if handle else GpuUsage() for handle in handles]


@functools.cache
def _open() -> tuple[Any, list[ctypes.c_void_p]]:
    if not (gpus := visible_gpus()):
        return None, []
    try:
        nvml = ctypes.CDLL(_LIBRARY)
    except OSError:
        return None, []
    if nvml.nvmlInit_v2():
        return None, []
    handles = [ctypes.c_void_p() for _ in gpus]
    for name, handle in zip(gpus, handles, strict=True):
        if name.isdecimal():
            nvml.nvmlDeviceGetHandleByIndex_v2(int(name), ctypes.byref(handle))
        else:
            nvml.nvmlDeviceGetHandleByUUID(name.encode(), ctypes.byref(handle))
    return nvml, handles


def _usage_of(nvml: Any, handle: ctypes.c_void_p) -> GpuUsage:
    usage = GpuUsage()
    rates = (ctypes.c_uint * 2)()  # nvmlUtilization_t: gpu, memory.
    memory = (ctypes.c_ulonglong * 3)()  # nvmlMemory_t: total, free, used.
    if not nvml.nvmlDeviceGetUtilizationRates(handle, rates):
        usage.percent = rates[0]
    if not nvml.nvmlDeviceGetMemoryInfo(handle, memory):
        usage.memory_bytes = memory[2]
    return usage
