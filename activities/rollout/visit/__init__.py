"""One visit: a node gets its packages and its reboot in the first drain that a plan gives it."""
