"""What `mesh status` and `mesh stacks` show: collecting it from procs and hosts, and shaping it."""
