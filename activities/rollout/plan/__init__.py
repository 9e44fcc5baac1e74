"""Making a plan: the API's stages, what the cluster adds to them, and what is known to block them."""
