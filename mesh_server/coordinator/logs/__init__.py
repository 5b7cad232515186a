"""The job's output: what is kept, what is folded, and the procs' log levels."""
