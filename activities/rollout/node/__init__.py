"""What is done to one node, from its lock to its release."""
