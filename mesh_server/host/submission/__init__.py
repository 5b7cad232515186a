"""A host agent's part in a submitted job: it runs the script, or follows the agent that does."""
