"""The part of `make chaos` that kills the hosts of a training job with spares and a store."""
