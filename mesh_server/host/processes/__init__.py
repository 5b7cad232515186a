"""How a host agent starts and ends real processes."""
