"""Whatever passes through Temporal is signed, and the worker acts on nothing else.

docs/reference/security.md has the limits.
"""
