"""Writes the files that show a failure without pplreg. Each is run before it is offered."""
