"""A job's history on disk: one SQLite file, its format, and what writes, bounds and reads it."""
