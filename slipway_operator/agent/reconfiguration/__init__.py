"""What a new configuration changes on this node, who judges it first, and how each component takes it up."""
