"""The gRPC contract between the SDK, the servers and other clients."""
