"""Sending messages and waiting for replies: endpoints, futures and ports."""
