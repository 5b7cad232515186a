"""The variable that switches the history off."""

import os


def history_is_enabled() -> bool:
    """Whether jobs record a history. Raises `ValueError` if `MESH_HISTORY` is not on or off."""
    setting = os.environ.get("MESH_HISTORY", "")
    if (word := setting.strip().lower() or "on") not in ("on", "off"):
        raise ValueError(f"MESH_HISTORY is {setting!r}; it must be 'on' or 'off'")
    return word == "on"
