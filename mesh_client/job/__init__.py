"""Jobs get machines, and give them to a script as named host meshes."""

from mesh_client.job.base import JobState, JobTrait
from mesh_client.job.local import LocalJob
from mesh_client.job.process import ProcessJob

__all__ = ["JobState", "JobTrait", "LocalJob", "ProcessJob"]
