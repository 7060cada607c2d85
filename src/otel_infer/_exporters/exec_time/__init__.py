"""Execution times by backend, operation and size, in onert's format."""
