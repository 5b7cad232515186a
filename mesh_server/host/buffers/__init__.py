"""A host agent's part in one-sided buffers: serving those of its host, and reaching others."""
