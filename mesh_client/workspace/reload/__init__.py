"""Has running procs reload the code that a workspace sync has brought."""
