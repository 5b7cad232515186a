"""How bytes move: links, the codec and shared memory."""

import os

# gRPC reads these when it starts. Its fork handlers break a forking DataLoader in a process with
# a live stream, and its informational logs would end up in users' terminals.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
