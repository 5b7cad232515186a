"""Runs jobs under faults, and checks the runtime's promises. See docs/reference/chaos.md."""
