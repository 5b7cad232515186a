"""A proc's side of `breakpoint()`, `mesh debug`, `mesh status` and `mesh stacks`."""
