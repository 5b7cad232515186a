"""The coordinator: one process per job, which tracks the job's hosts, meshes, owners and failures.

`services/` takes requests from clients. `state/` decides what follows from them and from the events
that hosts report. `job.py` joins the two, and sends the resulting commands to `hosts.py`.
"""
