"""Guests: scripts and notebooks that join a job which another script has started.

| file | job |
| --- | --- |
| `api` | `connect`, and the `Guest` that it returns |
| `lookup` | finds a running job by its id or address, for the `mesh` command too |
| `proc` | the guest's proc in the job, from its admission to its leaving |
| `forwarding` | on another machine, a local socket that leads to a host of the job |
"""
