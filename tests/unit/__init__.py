"""Tests of one part by itself, with no job."""
