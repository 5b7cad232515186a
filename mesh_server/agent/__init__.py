"""The server inside each proc: its mailboxes, its links to other procs, and its routes."""
