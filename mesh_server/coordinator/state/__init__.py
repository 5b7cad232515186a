"""The state machine of a job. Events and a clock go in, effects come out; it does no I/O."""
