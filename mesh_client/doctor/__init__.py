"""Finds what is wrong with a job, from its history."""
