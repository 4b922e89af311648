"""Feature extractors that every head can use."""
