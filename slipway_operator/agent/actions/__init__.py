"""What an agent can do. Each module has HANDLERS, from action class to the function that performs it."""
