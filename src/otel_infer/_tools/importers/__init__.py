"""Profiles and traces, read into the same records as live runs. One module a format."""
