"""Renderers of the one result object."""
