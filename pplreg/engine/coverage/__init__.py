"""Finds the kernels that a change touches, and makes an engine that tells when they run."""
