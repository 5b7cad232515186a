"""How bytes move: links, the codec and shared memory."""

import os

# gRPC reads these when it starts. Its fork handlers break a forking DataLoader in a process with
# a live stream, and its informational logs would end up in users' terminals.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
# Its own resolver reads only /etc/hosts and DNS, and would miss the names of LDAP, NIS or mDNS.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
