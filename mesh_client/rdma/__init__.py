"""One-sided buffers: read and write another proc's memory without calling its actor."""

from mesh_client.rdma.buffer import RDMAAction, RDMABuffer
from mesh_client.rdma.bundle import TensorBundle
from mesh_client.rdma.transfer import BufferLostError

__all__ = ["BufferLostError", "RDMAAction", "RDMABuffer", "TensorBundle"]
