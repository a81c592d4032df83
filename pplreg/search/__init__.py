"""Searches that take many runs: for a pass that differs, for the node at fault, and for a smaller case."""
