"""Chooses which runs get job spans, and carries records to exporters through bounded queues."""
