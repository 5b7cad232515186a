"""The host agent: one per machine, starting its procs and relaying their frames."""
