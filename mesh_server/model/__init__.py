"""Shapes, ids, errors and limits. Nothing here imports gRPC or torch."""
