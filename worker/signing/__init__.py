"""Whatever passes through Temporal is signed, and the worker acts on nothing else. docs/security.md has the limits."""
