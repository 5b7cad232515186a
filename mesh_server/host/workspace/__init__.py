"""A host's end of workspace sync."""
