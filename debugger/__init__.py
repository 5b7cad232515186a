"""The distributed debugger: pdb bridge, session table, command grammar and console."""
