"""Sizes and times that more than one part of the runtime must agree on."""

import sys

MIB = 1 << 20

CREDIT_WINDOW = 64 * MIB
"""Bytes that one proc may have in one actor's mailbox before its next send blocks."""

CREDIT_STEP = CREDIT_WINDOW // 8
"""The least credit that is returned at once, so that small messages need no frame each."""

MESSAGE_OVERHEAD = 512
"""Bytes of credit that a message costs beyond its payload. It bounds the count of tiny ones."""

CHUNK = MIB
"""The size that gRPC messages are filled to."""

MAX_FRAME = 32 * MIB
"""The largest frame in bytes; a larger one ends its link. Real payloads are at most 1 MiB."""

MAX_RPC_MESSAGE = 256 * MIB
"""The largest gRPC message in bytes. It must hold a failure on thousands of ranks."""

MAX_DETAIL = 64 * 1024
"""Characters of a traceback that a failure report keeps, counted from its end."""

MAX_CAUSES = 32
"""Levels of unhandled failure that a report keeps. Protobuf parses no nesting beyond 100."""

MAX_PROCS_PER_HOST = 1024
"""The most procs that one mesh may have on one host."""

MAX_NAME = 256
"""Characters in the name of a mesh."""

EVENT_BYTES = 4 * MIB
"""Bytes of its latest events that a job keeps for monitors and `mesh events`."""

STOP_SECONDS = 10.0
"""How long a server gets to exit, and an actor for each message once its owner has failed."""

FINISH_SECONDS = 600.0
"""How long a clean stop waits for any one of its messages to finish, and for a `__cleanup__`."""

CLEANUP_SECONDS = 30.0
"""How long a `__cleanup__` gets after an error or a Ctrl-C."""

CONSTRUCTOR_SECONDS = 10.0
"""How long a stop waits for the start of an actor for which no message waits."""

STALL_SECONDS = 5.0
"""How long a receiver that waits itself may take nothing, before its senders' window doubles."""

REMEMBERED_ENDINGS = 1024
"""How many ended meshes are remembered, so that a late caller learns why they ended."""

MAX_GUESTS = 256
"""How many guests a job may have at once."""

GUEST_SILENCE_SECONDS = 120
"""How long a guest on another machine waits for a sign of its job, before its calls fail."""

LEADER_SILENCE_SECONDS = 600.0
"""How long an idle host of a submitted job waits for a sign of the script's host, and exits."""

KEPT_SUBMISSIONS = 200
"""How many submitted jobs are remembered, with their output. Those that still run always are."""

MAX_JSON = 4 * MIB
"""The most bytes in the arguments of an `Endpoints.Call`, and in each rank's reply."""

PROTOCOL_VERSION = 3
"""Rises when a coordinator and a host agent of different releases could not work together."""

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
"""This interpreter's version. All hosts of a job must share it, as code travels as bytecode."""

LEASE_SECONDS = 30.0
"""How long a host may be silent before it is lost, unless the user says otherwise."""

ATTACH_SECONDS = 120.0
"""How long a host agent that does not answer yet is waited for, unless the user says otherwise."""
