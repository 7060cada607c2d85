"""A run from its start to its record, with its jobs and events, and the stages around runs."""
