"""How a host agent starts and ends the processes of its procs.

`launcher.py` is the entry point. It starts a template (`template.py`), which imports the runtime
once and forks each proc. The template notices a proc's death in `proc_exit_watcher.py`.
"""
