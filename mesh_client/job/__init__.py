"""Jobs: objects that get machines from a scheduler and give them to a script as host meshes."""

from mesh_client.job.base import JobState, JobTrait, job_load
from mesh_client.job.config import hosts_from_config
from mesh_client.job.kubernetes import KubernetesJob
from mesh_client.job.local import LocalJob
from mesh_client.job.process import ProcessJob
from mesh_client.job.slurm import SlurmJob
from mesh_client.job.slurm_commands import SlurmError
from mesh_client.job.ssh import SSHJob

__all__ = [
    "JobState",
    "JobTrait",
    "KubernetesJob",
    "LocalJob",
    "ProcessJob",
    "SSHJob",
    "SlurmError",
    "SlurmJob",
    "hosts_from_config",
    "job_load",
]
