"""The coordinator's gRPC services, one file for each. They turn requests into calls on `Job`."""
