import grpc

from mesh_server.coordinator.job import Job


def add_service(job: Job, server: grpc.aio.Server) -> None:
    """Serve it for `job`."""
