"""The output of a host's procs: its log files, and its way to the coordinator."""
