"""The actormesh SDK."""
