"""Submitted jobs: scripts that run detached under a host agent, here or inside an allocation.

| file | job |
| --- | --- |
| `starting` | starts one, and records it |
| `submission` | finds it again by its id: its state, its output, its end |
| `sites` | for each kind of host, how its agent is reached and what it leaves behind |
| `batch` | the entry point of a Slurm batch job |
"""
