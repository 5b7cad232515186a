"""`mesh run` and `mesh exec`, which run programs on hosts.

`flags` and `settings` read torchrun's command line. For each try, `attempt` spawns a proc for every
rank (`rank`) and a helper on every host (`node`), and follows them until they have exited.
"""
