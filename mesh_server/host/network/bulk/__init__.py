"""Connections between hosts that carry large amounts of data, apart from gRPC."""
