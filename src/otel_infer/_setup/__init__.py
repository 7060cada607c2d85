"""Settings, the choice of route, and `Telemetry`."""
