"""Carries records to exporters: which runs, by what route, through bounded queues."""
