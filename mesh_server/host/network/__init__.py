"""A host agent's connections to other hosts and to the coordinator."""
