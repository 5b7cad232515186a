"""The handles to hosts, procs and actors, and the allocators that provide hosts."""
