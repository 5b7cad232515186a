"""What the coordinator and a proc agree on about Python's `logging`."""

LEVEL_VARIABLE = "MESH_PROC_LOG_LEVEL"
"""Tells a new process the level that its mesh has been given."""
