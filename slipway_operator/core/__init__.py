"""Models and rules that do no I/O and name no API."""
