"""Tests of jobs with host agents, networks and schedulers."""
