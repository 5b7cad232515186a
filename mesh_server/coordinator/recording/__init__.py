"""Records a job's history: what happens in it, and samples of its hosts, procs and actors."""
