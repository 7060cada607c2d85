"""Custom events, and those who listen to them."""
