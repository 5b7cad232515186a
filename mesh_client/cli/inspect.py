from mesh_client.cli.connect import Commands


def add_commands(commands: Commands) -> None:
    """Add them."""
