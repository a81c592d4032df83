"""Parsing and exit codes."""
