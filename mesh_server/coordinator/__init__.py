"""The coordinator: one per job, holding its hosts, meshes, owners and failures."""
