"""The state machine of a job. Events and a clock go in, effects come out; it does no I/O.

`ownership` holds the meshes, and `startup` starts them. `finishing` waits for their accepted work,
and `teardown` then stops them. `deaths` handles a proc or actor that has died, and `restart_policy`
decides whether it is restarted. `alerts` tells the user what was waited for, dropped or restarted.
`worlds` keeps torchrun's variables for a mesh's procs, and `devices` gives out GPUs.
`spares` chooses spare hosts, and `synced_code` says what they lack of the workspace.
"""
