"""What an agent can do. The table in `handlers` names the function for each action."""
