"""The parts of preflight that need the node itself."""
