"""What each op should compute, in float64, written from its definition. It uses numpy and no engine."""
