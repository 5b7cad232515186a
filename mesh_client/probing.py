from mesh_client.scope import Home


def install(home: Home, *, is_outermost: bool) -> None:
    """Called on the I/O loop when a proc starts, before its bootstrap."""
