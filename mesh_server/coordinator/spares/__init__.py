"""Spare hosts. `state/spares.py` makes the decisions, and `state/deaths.py` moves the ranks.

`pools` keeps the spares warm, and has one take a host's place. `workspace_copy` gives a spare the
synced code, and `faulty_hosts` sets aside a host whose ranks keep dying.
"""
