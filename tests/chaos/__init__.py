"""Runs jobs under faults, and checks what happened against the promises. See docs/chaos.md."""
