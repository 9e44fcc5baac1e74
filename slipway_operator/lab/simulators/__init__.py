"""Each module here simulates one thing, and adds it to the lab in `register(registry)`.

See docs/contributing/lab.md.
"""
