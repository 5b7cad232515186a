"""Has live procs take up the code that a workspace sync has brought."""

from mesh_client.reloading.asking import refresh
from mesh_client.reloading.reloader import install

__all__ = ["install", "refresh"]
