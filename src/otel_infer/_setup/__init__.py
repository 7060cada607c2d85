"""Turns `configure`'s settings into a `Telemetry`, with its destinations and its route."""
