"""Links over Unix sockets: the fast path between the processes of one machine."""
