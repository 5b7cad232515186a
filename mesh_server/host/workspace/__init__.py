"""The host's side of workspace sync: it keeps copies of the directories that a script sends."""
