"""Large values: shared memory, and memory that other processes read and write directly."""
