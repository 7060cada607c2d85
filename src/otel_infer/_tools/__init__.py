"""The commands, and all that only they need. None of it runs in a service."""
