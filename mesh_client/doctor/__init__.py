"""Finds what is wrong with a job, from its history. Each rule is a plain function of a `Case`."""

from mesh_client.doctor.case import Case, Finding
from mesh_client.doctor.diagnosis import diagnose, examine

__all__ = ["Case", "Finding", "diagnose", "examine"]
