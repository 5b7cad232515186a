"""Tests of real jobs on one host."""
