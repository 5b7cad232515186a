"""Reading the stack of a thread that runs, as every job's history does."""

import gc
import subprocess
import sys

from mesh_client.actors.awaited import reading_frames

FINALIZERS_THAT_GIVE_UP_THE_GIL = """
import gc, sys, threading, time
from mesh_client.debugging.live_stacks import current_frames, entries_to

def descend(depth):
    return depth and descend(depth - 1) + 1

def work():
    while True:
        descend(600)

class Litter:
    def __del__(self):
        time.sleep(0.001)

sys.setswitchinterval(0.001)
gc.set_threshold(100)
(thread := threading.Thread(target=work, daemon=True)).start()
for _ in range(200):
    litter = Litter()
    litter.cycle = litter
    del litter
    time.sleep(0.0001)
    assert entries_to(current_frames()[thread.ident])
"""


def test_a_collection_does_not_crash_the_process():
    subprocess.run([sys.executable, "-c", FINALIZERS_THAT_GIVE_UP_THE_GIL], check=True)


def test_what_user_code_tells_the_collector_meanwhile_holds():
    thresholds = gc.get_threshold()
    try:
        with reading_frames(), reading_frames():
            gc.disable()
        assert not gc.isenabled() and gc.get_threshold() == thresholds
    finally:
        gc.enable()
