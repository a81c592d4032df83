"""Baselines, results and caches on disk."""
