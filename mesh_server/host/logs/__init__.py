"""The output of a host's procs: written to log files, and sent to the coordinator."""
