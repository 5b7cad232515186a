"""Has live procs take up the code that a workspace sync has brought."""

from mesh_client.workspace.reload.reloader import install
from mesh_client.workspace.reload.request import refresh

__all__ = ["install", "refresh"]
