"""The coordinator's gRPC services, one file for each. They only translate."""
