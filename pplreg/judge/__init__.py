"""Pure functions from traces to figures, and from findings to verdicts: no I/O and no engine."""
