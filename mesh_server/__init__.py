"""The servers of actormesh: the coordinator, the host agent and the agent in each proc."""

import sys

if sys.platform != "linux":
    raise ImportError(
        f"actormesh needs Linux, and this is {sys.platform}. "
        "Run the script on a Linux machine, in a container, or under WSL 2"
    )
