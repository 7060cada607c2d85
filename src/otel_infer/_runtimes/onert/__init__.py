"""onert."""
