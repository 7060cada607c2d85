"""One `Run`, its observers and its events."""
