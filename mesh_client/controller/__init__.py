"""The script's side of a job: starting it, printing its output and ending it."""
