"""Finds or compiles an engine, and tells what its libraries hold."""
