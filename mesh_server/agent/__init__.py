"""The agent: one per proc, holding its mailboxes, ports and routes."""
