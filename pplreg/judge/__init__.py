"""Pure functions from traces to verdicts: no I/O and no engine."""
