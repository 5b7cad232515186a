"""Buffers between hosts through NVIDIA's NIXL, which is imported only once it is used."""
