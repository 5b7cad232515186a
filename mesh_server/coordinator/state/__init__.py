"""The state machine of a job. Events and a clock go in, effects come out; it does no I/O.

`ownership` holds the meshes, `startup` starts them and `teardown` stops them. `deaths` handles a
proc or actor that has died, and `restart_policy` decides whether it is restarted.
"""
