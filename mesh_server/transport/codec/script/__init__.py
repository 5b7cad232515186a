"""Sends the classes and functions of a script or a notebook, which no proc can import.

Each receiver has one copy of the script's namespace, which in a proc is `__main__`, and one copy of
each class. Their names are sent as numbered *records*, and a record is installed at most once.

| file | job |
| --- | --- |
| `records` | what a record is, which ones go together, and in what order they are loaded |
| `owners` | the namespaces and classes that this process knows |
| `guests` | frees those of a guest that has left |
| `recording` | notices that a value has changed, and makes its next record |
| `sending`, `receiving` | put records into a message, and install them |
| `classes`, `functions`, `wrappers` | take each kind of object apart, and rebuild it |
"""

from mesh_server.transport.codec.script.classes import is_from_script
from mesh_server.transport.codec.script.owners import SCRIPT_VARIABLE, open_main, script_id
from mesh_server.transport.codec.script.receiving import before_update
from mesh_server.transport.codec.script.recording import is_function
from mesh_server.transport.codec.script.sending import Pickler, Receivers, dumps

__all__ = [
    "SCRIPT_VARIABLE",
    "Pickler",
    "Receivers",
    "before_update",
    "dumps",
    "is_from_script",
    "is_function",
    "open_main",
    "script_id",
]
