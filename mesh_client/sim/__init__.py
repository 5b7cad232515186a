"""Simulated hosts: the real coordinator, host agents and procs, all inside this process."""
