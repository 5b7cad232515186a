"""Runs programs that were written for Monarch, under its module names."""
