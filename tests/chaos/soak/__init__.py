"""Runs one job for long, and checks that none of its processes grows."""
