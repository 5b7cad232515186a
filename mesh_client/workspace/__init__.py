"""Mirrors directories, and a conda environment, to hosts."""

from mesh_client.workspace.api import CondaEnvironment, SyncResult, Workspace

__all__ = ["CondaEnvironment", "SyncResult", "Workspace"]
