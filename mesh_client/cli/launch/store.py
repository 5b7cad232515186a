"""A program that serves `torch.distributed`'s store on the listening socket that it is given.

As under torchrun, no rank holds the store, so that any rank may end first. It is run by its path.
"""

import importlib
import os
import signal
import socket
import sys

if __name__ == "__main__":
    # A scheduler signals every process, and the ranks may need the store to save.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # It warns of every failed name lookup.
    listener = socket.socket(fileno=int(sys.argv[1]))
    store = importlib.import_module("torch.distributed").TCPStore(
        "localhost",
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    while True:
        signal.pause()
